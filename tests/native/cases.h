// The tests. Those named for an op draw one problem and hold its kernels to a loop in double.
#pragma once

namespace ssmrt::testing {

void ssd_scan();
void selective_scan();
void mamba3_scan();
void gated_delta_rule();
void scan_backward();
void causal_conv1d();
void depthwise_conv();
void rms_norm();
void attention();
void cached_attention();
void moe();
void quantized_linear();
void quantized_embedding();

void bad_indices_are_refused_before_any_write();
void an_empty_tensor_cannot_claim_sizes_that_overflow();
void a_state_and_its_gradient_must_agree();
void a_huge_stride_is_not_staged();
void every_16_bit_value_survives_a_round_trip();
void denormals_are_flushed_only_inside_a_call();
void routing_on_nan_stays_among_the_experts();

}  // namespace ssmrt::testing
