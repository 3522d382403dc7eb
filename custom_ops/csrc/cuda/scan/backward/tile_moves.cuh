// Loads and stores of 16-bit tiles (see mma_tile.cuh) by any one warpgroup of a block. A matrix in
// global memory may be smaller than a tile.
#pragma once

#include "cuda/arch/mma_tile.cuh"

namespace ssmrt::cuda::backward {

inline constexpr int kWarpgroup = 128;

__device__ __forceinline__ int warp_in_group() { return threadIdx.x / 32 % 4; }

// The rows (`half` is 0 or 1) and the first column of each pair that a thread holds of an
// accumulator.
__device__ __forceinline__ int held_row(int half) {
  return 16 * warp_in_group() + threadIdx.x % 32 / 4 + 8 * half;
}
__device__ __forceinline__ int held_column(int j) { return 8 * j + 2 * (threadIdx.x % 4); }

// Calls visit(j, half) for each pair that a thread holds: sums.at[j][2 * half] and the next.
template <class Visit>
__device__ __forceinline__ void each_pair(Visit visit) {
#pragma unroll
  for (int j = 0; j < 8; ++j) {
#pragma unroll
    for (int half = 0; half < 2; ++half) visit(j, half);
  }
}

__device__ __forceinline__ uint32_t& pair_of(FragmentA& operand, int j, int half) {
  return operand.at[j / 2][2 * (j % 2) + half];
}

// Starts the copy, with zeros for what the matrix lacks.
template <class T>
__device__ __forceinline__ void copy_tile(char* tile, const T* corner, int64_t stride, int rows,
                                          int columns) {
  const int row = threadIdx.x % kWarpgroup / 8, vector = threadIdx.x % 8;
  const uint32_t to = shared_address(tile) + swizzle_offset(row, vector);
  const T* from = corner + row * stride + 8 * vector;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const bool exists = row + 16 * i < rows && 8 * vector < columns;
    cp_async(to + i * kTileBytes / 4, exists ? from + 16 * i * stride : corner, exists);
  }
}

// This warp's rows of a tile, or of its transpose.
__device__ __forceinline__ FragmentA rows_of(const char* tile) {
  return load_fragment(tile, warp_in_group());
}
__device__ __forceinline__ FragmentA columns_of(const char* tile) {
  return load_fragment<true>(tile, warp_in_group());
}

// sums = left right, added to what it holds if `add`, and complete on return.
template <class Mma, OperandB kB>
__device__ __forceinline__ void gemm(Accumulator& sums, const FragmentA& left, const char* right,
                                     bool add) {
  Mma::fence();
  Mma::template gemm<kB>(sums, left, right, add);
  Mma::commit();
  Mma::template wait<0>(sums);
}

// Writes this warp's rows, or adds them to the matrix. They pass through the same rows of
// `staging`, so that they leave 16 bytes at a time.
template <class Mma, class T>
__device__ __forceinline__ void write_rows(const Accumulator& sums, char* staging, T* corner,
                                           int64_t stride, int rows, int columns, bool add) {
  store_fragment<Mma>(staging, warp_in_group(), to_fragment<T>(sums));
  __syncwarp();
  const int first = 16 * warp_in_group() + threadIdx.x % 32 / 8, vector = threadIdx.x % 8;
  T* to = corner + first * stride + 8 * vector;
#pragma unroll
  for (int i = 0; i < 16; i += 4) {
    uint4 values = *reinterpret_cast<const uint4*>(staging + swizzle_offset(first + i, vector));
    if (first + i >= rows || 8 * vector >= columns) continue;
    uint4* target = reinterpret_cast<uint4*>(to + i * stride);
    if (add) {
      const uint4 old = *target;
      values = {add_pairs<T>(values.x, old.x), add_pairs<T>(values.y, old.y),
                add_pairs<T>(values.z, old.z), add_pairs<T>(values.w, old.w)};
    }
    __stwb(target, values);  // a plain assignment was compiled to four stores
  }
  __syncwarp();
}

}  // namespace ssmrt::cuda::backward
