// The inverse of I - N for a strictly lower triangular N of 64 x 64, by four warps on tensor cores.
//
// Each warp inverts its 16 x 16 diagonal block by merging blocks of 1, 2, 4 and 8, and then finds
// the rest of its 16 rows by block substitution. The shorter (I + N)(I + N^2)(I + N^4)... would
// lose every digit when a key repeats. The entries are of order one, so the operands are fp16,
// which has three more bits than bf16.
#pragma once

#include "cuda/arch/mma_tile.cuh"

namespace ssmrt::cuda::delta {

using Block = uint32_t[4];  // a warp's 16 x 16, as mma() takes its A

// A block's fp32 sums. B is given as ldmatrix_trans() leaves it.
struct BlockSums {
  float halves[2][4] = {};

  __device__ __forceinline__ void add_product(const Block& a, const Block& b) {
    mma<__half>(halves[0], a, b[0], b[1]);
    mma<__half>(halves[1], a, b[2], b[3]);
  }

  __device__ __forceinline__ void round_into(Block& block) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      block[i] = pack<__half>(halves[i / 2][2 * (i % 2)], halves[i / 2][2 * (i % 2) + 1]);
    }
  }
};

// product = a b. It may be either operand.
__device__ __forceinline__ void multiply(Block& product, const Block& a, const Block& b) {
  const Block as_b = {movmatrix_trans(b[0]), movmatrix_trans(b[1]), movmatrix_trans(b[2]),
                      movmatrix_trans(b[3])};
  BlockSums sums;
  sums.add_product(a, as_b);
  sums.round_into(product);
}

// Sets to zero the entries of a block for which keep(row, column) is false.
template <class Keep>
__device__ __forceinline__ void mask(Block& to, const Block& from, Keep keep) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = threadIdx.x % 32 / 4 + 8 * (i % 2),
              column = 2 * (threadIdx.x % 4) + 8 * (i / 2);
    to[i] = from[i] & ((keep(row, column) ? 0xffffu : 0) | (keep(row, column + 1) ? ~0xffffu : 0));
  }
}

__device__ __forceinline__ void invert_diagonal_block(Block& X, const Block& N) {
  constexpr uint32_t kOnes = 0x3c003c00;
  mask(X, {kOnes, kOnes, kOnes, kOnes}, [](int row, int column) { return row == column; });
#pragma unroll
  for (int half = 1; half < 16; half *= 2) {
    Block corner;  // what joins two inverted blocks of `half`
    mask(corner, N, [=](int row, int column) { return (row ^ column) / half == 1; });
    if (half > 1) {
      multiply(corner, X, corner);
      multiply(corner, corner, X);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) X[i] = add_pairs<__half>(X[i], corner[i]);
  }
}

// Takes this warp's rows of N and returns the same rows of the inverse, both in fp16. The whole
// block must call it, with a tile that nothing else uses.
template <class Mma>
__device__ __forceinline__ FragmentA invert(const FragmentA& N, char* tile) {
  const int warp = threadIdx.x / 32;
  Block diagonal = {}, inverted;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    if (j < warp) Mma::template store<false>(tile, warp, j, N.at[j]);
#pragma unroll
    for (int i = 0; i < 4; ++i) diagonal[i] = j == warp ? N.at[j][i] : diagonal[i];
  }
  invert_diagonal_block(inverted, diagonal);
  Mma::template store<false>(tile, warp, warp, inverted);
  __syncthreads();

  // From X (I - N) = I: block j of a row is (the sum of X_m N_mj over m > j) X_jj.
  const auto add_product = [&](BlockSums& sums, const Block& a, int down, int across) {
    Block b;
    ldmatrix_trans(b, shared_address(tile) + ldmatrix_col_major(down, across));
    sums.add_product(a, b);
  };
  FragmentA X;
#pragma unroll
  for (int j = 3; j >= 0; --j) {
#pragma unroll
    for (int i = 0; i < 4; ++i) X.at[j][i] = j == warp ? inverted[i] : 0;
    if (j >= warp) continue;
    BlockSums sum, product;
#pragma unroll
    for (int m = j + 1; m < 4; ++m) {
      if (m <= warp) add_product(sum, X.at[m], m, j);
    }
    sum.round_into(X.at[j]);
    add_product(product, X.at[j], j, j);
    product.round_into(X.at[j]);
  }
  return X;
}

}  // namespace ssmrt::cuda::delta
