// Routing and experts. The definition is the reference in moe.py.
#pragma once

#include "core/arguments.h"
#include "core/quantized_matrix.h"

namespace ssmrt {

struct Moe {
  static const Schema& schema();
  static Moe bind(Binder& in);
  Bucket bucket() const;

  static constexpr int64_t kMaxExperts = 1024;

  DType type;
  DType weight_type;  // of w_in and w_out: `type`, or under fp32 activations also fp16 or bf16
  int64_t tokens, width, hidden, experts;
  int64_t top_k, groups, top_groups;
  const void* x;               // (tokens, width)
  const float* router_logits;  // (tokens, experts); NaN must still choose valid experts
  const void* w_in;            // (experts, gated ? 2 * hidden : hidden, width)
  const void* w_out;           // (experts, width, hidden)
  QuantizedMatrix quantized_in, quantized_out;  // replace w_in and w_out when `quantized`
  const float* score_bias;                      // optional: (experts)
  void* y;                                      // (tokens, width)
  Activation activation;
  bool quantized, gated, sigmoid, normalize;
  float scale;
};

// MoE with quantised weights. It binds to the same arguments, and so runs on the same kernels.
struct QuantizedMoe : Moe {
  static const Schema& schema();
  static QuantizedMoe bind(Binder& in);
};

}  // namespace ssmrt
