// Reductions and a prefix sum over the lanes of a warp. The whole warp must call them.
#pragma once

#include "cuda/arch/ptx_sm80.cuh"

namespace ssmrt::cuda {

// The sum over each run of `lanes` (a power of two), in all of its lanes.
__device__ __forceinline__ float warp_sum(float u, int lanes = 32) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    if (distance < lanes) u += __shfl_xor_sync(kFullMask, u, distance);
  }
  return u;
}

__device__ __forceinline__ float warp_max(float u) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    u = fmaxf(u, __shfl_xor_sync(kFullMask, u, distance));
  }
  return u;
}

// The sum over this lane and those before it.
template <class Number>
__device__ __forceinline__ Number warp_inclusive_sum(Number u) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const Number before = __shfl_up_sync(kFullMask, u, distance);
    if (threadIdx.x % 32 >= distance) u += before;
  }
  return u;
}

}  // namespace ssmrt::cuda
