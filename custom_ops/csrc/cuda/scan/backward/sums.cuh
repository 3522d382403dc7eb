// Sums across lanes and across blocks, in a fixed order so that they are deterministic.
#pragma once

#include "cuda/arch/warp_reduce.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/scan/backward/kernels.h"

namespace ssmrt::cuda::backward {

// For 64 values, two in each lane: the sum of each value and those after it.
__device__ __forceinline__ float2 suffix_sums(float2 u) {
  float sum = u.x + u.y;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const float after = __shfl_down_sync(kFullMask, sum, distance);
    if (threadIdx.x % 32 + distance < 32) sum += after;
  }
  const float after = __shfl_down_sync(kFullMask, sum, 1);
  return {sum, u.y + (threadIdx.x % 32 < 31 ? after : 0)};
}

// For 64 values, two in each lane: the sum of the values before each.
__device__ __forceinline__ float2 exclusive_prefix_sums(float2 u) {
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
void reduce(const PartialSums& sums, const Context& context, int64_t rows = 1);

}  // namespace ssmrt::cuda::backward
