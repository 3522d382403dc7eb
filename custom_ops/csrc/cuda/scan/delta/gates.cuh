// The gated delta rule's activations of its small inputs, which all of its kernels share.
#pragma once

#include "cuda/arch/math.cuh"
#include "ops/gated_delta_rule.h"

namespace ssmrt::cuda::delta {

// The parameters of one gate, which stands at `column` of its token's row.
class Gate {
 public:
  __device__ __forceinline__ Gate(const GatedDeltaRule& op, int head, int64_t column)
      : is_raw_(op.A), rate_(op.A ? op.A[head] : 1), bias_(op.dt_bias ? op.dt_bias[column] : 0) {}

  __device__ __forceinline__ float log2_decay(float g) const {
    return kLog2E * rate_ * (is_raw_ ? softplus(g + bias_) : g);
  }

 private:
  bool is_raw_;
  float rate_, bias_;
};

__device__ __forceinline__ float beta_of(const GatedDeltaRule& op, float beta) {
  return op.beta_scale * (op.beta_sigmoid ? sigmoid(beta) : beta);
}

// What a query or key is multiplied by, given the sum of its squares.
__device__ __forceinline__ float norm_factor(const GatedDeltaRule& op, float squares) {
  return op.normalize ? rsqrtf(squares + GatedDeltaRule::kNormEps) : 1.0f;
}

}  // namespace ssmrt::cuda::delta
