// Sums across lanes and across blocks, in a fixed order.
#pragma once

#include "cuda/arch/warp_reduce.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/scan/backward/kernels.h"

namespace ssmrt::cuda::backward {

// Sums each of kCount values over every (kCount / kLeft)th part of the warp, and deals the sums
// out: a lane is left with kLeft consecutive ones, in the first of `values`, by its highest bits.
template <int kLeft, int kDistance = 16, int kCount>
__device__ __forceinline__ void sum_and_deal(float (&values)[kCount]) {
  constexpr int kHalf = kCount * kDistance / 32;
  const bool upper = threadIdx.x & kDistance;
#pragma unroll
  for (int i = 0; i < kHalf; ++i) {
    const float low = values[i], high = values[kHalf + i];
    values[i] = (upper ? high : low) + __shfl_xor_sync(kFullMask, upper ? low : high, kDistance);
  }
  if constexpr (kHalf > kLeft) sum_and_deal<kLeft, kDistance / 2>(values);
}

// Of 64 values, two to a lane: the sums of each and those after it.
__device__ __forceinline__ float2 sums_from(float2 u) {
  float sum = u.x + u.y;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const float after = __shfl_down_sync(kFullMask, sum, distance);
    if (threadIdx.x % 32 + distance < 32) sum += after;
  }
  const float after = __shfl_down_sync(kFullMask, sum, 1);
  return {sum, u.y + (threadIdx.x % 32 < 31 ? after : 0)};
}

// The sums of those before each.
__device__ __forceinline__ float2 sums_before(float2 u) {
  const float below = __shfl_up_sync(kFullMask, warp_inclusive_sum(u.x + u.y), 1);
  const float before = threadIdx.x % 32 ? below : 0;
  return {before, before + u.x};
}

// A gradient to which several blocks add, each by filling a copy of its own.
struct PartialSums {
  float* total;  // null for an absent gradient
  float* copies;
  int64_t size, count;

  // A single copy is the total itself.
  static PartialSums of(float* total, int64_t size, int64_t count, const Resources& resources) {
    return {total, total && count > 1 ? resources.borrow<float>(size * count) : total, size, count};
  }

  __device__ __forceinline__ float* operator[](int64_t copy) const { return copies + copy * size; }
};

// Fills the total. If `rows` is not 1, the copies are its transpose, with that many rows.
void add_up(const PartialSums& sums, const Context& context, int64_t rows = 1);

}  // namespace ssmrt::cuda::backward
