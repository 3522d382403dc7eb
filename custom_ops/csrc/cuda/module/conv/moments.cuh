// The statistics of a pixel's channels, which a GEMM gathers as they pass, for Conv::input_norm.
#pragma once

#include "cuda/arch/mma_step.cuh"
#include "cuda/arch/warp_reduce.cuh"
#include "ops/module/conv.h"

namespace ssmrt::cuda::conv {

// One pass suffices for 16-bit inputs: their own rounding drowns the variance before fp32 does.
__device__ __forceinline__ float standardizing_scale(const Standardization& norm, float2 moments,
                                                     float inverse_count) {
  const float mean = norm.subtracts_mean ? moments.x * inverse_count : 0;
  return rsqrtf(fmaxf(fmaf(moments.y, inverse_count, -mean * mean), 0) + norm.eps);
}

// A lane's share of a row's sum and sum of squares. Each is in two parts, for shorter chains.
class Moments {
 public:
  template <class T>
  __device__ __forceinline__ void add(const Vector16<T>& vector) {
    float values[kPerVector<T>];
    vector.upcast(values);
#pragma unroll
    for (int i = 0; i < kPerVector<T>; ++i) {
      sums_[i % 2] += values[i];
      squares_[i % 2] = fmaf(values[i], values[i], squares_[i % 2]);
    }
  }

  // Adds up the four lanes that share a row of an MMA's operand.
  __device__ __forceinline__ float2 of_row() const {
    return {warp_sum(sums_[0] + sums_[1], 4), warp_sum(squares_[0] + squares_[1], 4)};
  }

 private:
  float sums_[2] = {}, squares_[2] = {};
};

}  // namespace ssmrt::cuda::conv
