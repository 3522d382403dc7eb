// The statistics of a pixel's channels, which a GEMM gathers as they pass, for Conv::input_norm.
#pragma once

#include "cuda/arch/warp_reduce.cuh"
#include "ops/module/conv.h"

namespace ssmrt::cuda::conv {

// One pass suffices for 16-bit inputs: their own rounding drowns the variance before fp32 does.
struct Moments {
  float sum = 0, squares = 0;

  template <class T, int kCount>
  __device__ __forceinline__ void add(const Vector<T, kCount>& vector) {
    float values[kCount];
    vector.upcast(values);
#pragma unroll
    for (float value : values) sum += value, squares = fmaf(value, value, squares);
  }

  // Adds up the four lanes that share a row of an MMA's operand.
  __device__ __forceinline__ Moments of_row() const {
    return {warp_sum(sum, 4), warp_sum(squares, 4)};
  }

  __device__ __forceinline__ float scale(const Standardization& norm, float inverse_count) const {
    const float mean = norm.subtracts_mean ? sum * inverse_count : 0;
    return rsqrtf(fmaxf(fmaf(squares, inverse_count, -mean * mean), 0) + norm.eps);
  }
};

}  // namespace ssmrt::cuda::conv
