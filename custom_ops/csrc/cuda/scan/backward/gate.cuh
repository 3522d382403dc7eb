// The backward pass of the gate, y * silu(z).
#pragma once

#include "cuda/arch/math.cuh"

namespace ssmrt::cuda::backward {

// z's gradient, given that of the product.
__device__ __forceinline__ float gate_gradient(float gradient, float y, float z) {
  const float open = sigmoid(z);
  return gradient * y * open * fmaf(z, 1.0f - open, 1.0f);
}

}  // namespace ssmrt::cuda::backward
