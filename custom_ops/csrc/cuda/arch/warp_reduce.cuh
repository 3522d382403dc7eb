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

// Sums each value over the lanes that differ in bits kDistance, kDistance / 2 and so on, halving
// the values that a lane keeps each time. A lane ends with kKept consecutive sums at the start of
// `values`, and those bits of its number say which.
template <int kKept, int kDistance = 16, int kCount, int kHalf = kCount / 2>
__device__ __forceinline__ void warp_reduce_scatter(float (&values)[kCount]) {
  const bool upper = threadIdx.x & kDistance;
#pragma unroll
  for (int i = 0; i < kHalf; ++i) {
    const float low = values[i], high = values[kHalf + i];
    values[i] = (upper ? high : low) + __shfl_xor_sync(kFullMask, upper ? low : high, kDistance);
  }
  if constexpr (kHalf > kKept) warp_reduce_scatter<kKept, kDistance / 2, kCount, kHalf / 2>(values);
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
