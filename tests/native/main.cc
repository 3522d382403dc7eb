// native_tests LEVEL: tests the CPU kernels, if LEVEL is the instruction set in use.
#include <cstdio>
#include <cstring>
#include <string>

#include "call.h"
#include "cases.h"

int main(int count, char** arguments) {
  using namespace ssmrt::testing;
  constexpr int kSkipped = 77, kProblems = 24;
  if (count > 1 &&
      !std::strstr(ssmrt_describe(), ('"' + std::string(arguments[1]) + '"').c_str())) {
    std::printf("this processor has no %s\n", arguments[1]);
    return kSkipped;
  }
  for (auto test : {ssd_scan, selective_scan, mamba3_scan, gated_delta_rule, scan_backward,
                    causal_conv1d, depthwise_conv, rms_norm, attention, cached_attention, moe,
                    quantized_linear, quantized_embedding}) {
    for (int problem = 0; problem < kProblems; ++problem) test();
  }
  bad_indices_are_refused_before_any_write();
  an_empty_tensor_cannot_claim_sizes_that_overflow();
  a_state_and_its_gradient_must_agree();
  a_huge_stride_is_not_staged();
  every_16_bit_value_survives_a_round_trip();
  denormals_are_flushed_only_inside_a_call();
  routing_on_nan_stays_among_the_experts();
  std::printf("%d failures\n", failures());
  return failures() > 0;
}
