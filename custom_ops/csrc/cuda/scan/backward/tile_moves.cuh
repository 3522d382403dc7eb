// Moves of 16-bit tiles (cuda/arch/mma_tile.cuh) between global memory, shared memory and
// registers, by any one warpgroup of a block. A matrix in global memory may be smaller than a tile.
#pragma once

#include "cuda/arch/mma_tile.cuh"

namespace ssmrt::cuda::backward {

inline constexpr int kWarpgroup = 128;

__device__ __forceinline__ int warp_in_group() { return threadIdx.x / 32 % 4; }

// The rows (`half` is 0 or 1), and the first column of each pair, that a thread holds of a product.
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
  const int row = threadIdx.x % kWarpgroup / 8, piece = threadIdx.x % 8;
  const uint32_t to = shared_address(tile) + swizzle_offset(row, piece);
  const T* from = corner + row * stride + 8 * piece;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const bool exists = row + 16 * i < rows && 8 * piece < columns;
    cp_async(to + i * kTileBytes / 4, exists ? from + 16 * i * stride : corner, exists);
  }
}

// This warp's rows of a tile, or of its transpose.
__device__ __forceinline__ FragmentA rows_of(const char* tile) {
  FragmentA operand;
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    ldmatrix(operand.at[k], shared_address(tile) + ldmatrix_col_major(warp_in_group(), k));
  }
  return operand;
}

__device__ __forceinline__ FragmentA columns_of(const char* tile) {
  FragmentA operand;
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    ldmatrix_trans(operand.at[k], shared_address(tile) + ldmatrix_row_major(k, warp_in_group()));
  }
  return operand;
}

// sums = left right, added to what it holds if `add`, and complete on return.
template <class Mma, OperandB kB>
__device__ __forceinline__ void multiply(Accumulator& sums, const FragmentA& left,
                                         const char* right, bool add) {
  Mma::fence();
  Mma::template gemm<kB>(sums, left, right, add);
  Mma::commit();
  Mma::template wait<0>(sums);
}

template <class Mma>
__device__ __forceinline__ void store_rows(char* tile, const FragmentA& operand) {
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    Mma::template store<false>(tile, warp_in_group(), k, operand.at[k]);
  }
}

// Writes this warp's rows, or adds them to the matrix. They pass through the same rows of
// `staging`, so that they leave 16 bytes at a time.
template <class Mma, class T>
__device__ __forceinline__ void write_rows(const Accumulator& sums, char* staging, T* corner,
                                           int64_t stride, int rows, int columns, bool add) {
  store_rows<Mma>(staging, to_fragment<T>(sums));
  __syncwarp();
  const int first = 16 * warp_in_group() + threadIdx.x % 32 / 8, piece = threadIdx.x % 8;
  T* to = corner + first * stride + 8 * piece;
#pragma unroll
  for (int i = 0; i < 16; i += 4) {
    uint4 values = *reinterpret_cast<const uint4*>(staging + swizzle_offset(first + i, piece));
    if (first + i >= rows || 8 * piece >= columns) continue;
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
