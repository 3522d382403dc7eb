// The activations that ops take by name.
#pragma once

#include "core/arguments.h"
#include "cuda/arch/math.cuh"

namespace ssmrt::cuda {

// Activates values in place, choosing once for all of them. NaN stays NaN, as in PyTorch.
template <int kCount>
__device__ __forceinline__ void activate(Activation activation, float (&values)[kCount]) {
  const auto each = [&](auto function) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = function(values[i]);
  };
  const auto relu = [](float u) { return u < 0 ? 0.0f : u; };
  if (activation == Activation::kNone) return;
  if (activation == Activation::kRelu) {
    each(relu);
  } else if (activation == Activation::kRelu6) {
    each([&](float u) { return u > 6 ? 6.0f : relu(u); });
  } else if (activation == Activation::kSilu) {
    each([](float u) { return silu(u); });
  } else if (activation == Activation::kHardSwish) {
    each([](float u) { return u * __saturatef(fmaf(u, 1.0f / 6, 0.5f)); });
  } else if (activation == Activation::kRelu2) {
    each([&](float u) { return relu(u) * relu(u); });
  } else {
    each([](float u) { return 0.5f * u * (1.0f + erff(u * 0.70710678118654752f)); });
  }
}

}  // namespace ssmrt::cuda
