// FlashAttention on mma.sync, in fp16 or bf16, for every card: masks, biases and heads up to 256.
//
// A block of four warps owns 64 rows of queries. Each warp keeps its 16 queries and their outputs
// in registers, while the next tile of keys and values arrives in the other half of shared memory.
// When decoding, only the first warp has rows and the others just load. Memory bandwidth then
// bounds the kernel, and the blocks that share an SM keep enough loads in flight.
#pragma once

#include "cuda/attention/panels.cuh"
#include "cuda/attention/softmax.cuh"

namespace ssmrt::cuda::attention {

template <int kWidth>
struct Sm80Tiling {
  static constexpr int kKeys = kWidth > 128 ? 32 : 64;  // what the registers allow
  static constexpr int kResident = kWidth > 128 ? 2 : kWidth > 64 ? 3 : 4;
  static constexpr int kMatrixBytes = kKeys * kWidth * 2;
  static constexpr int kStageBytes = 2 * kMatrixBytes;
  static constexpr int kSharedBytes = 2 * kStageBytes;
};

template <class T, int kSteps, int kBlocks>
__device__ __forceinline__ void gemm_qk(float (&scores)[kBlocks][4],
                                        const uint32_t (&queries)[kSteps][4], uint32_t keys) {
#pragma unroll
  for (int k = 0; k < kSteps; ++k) {
#pragma unroll
    for (int j = 0; j < kBlocks / 2; ++j) {
      uint32_t b[4];
      ldmatrix(b, keys + k / 4 * kBlocks * 1024 + ldmatrix_row_major(j, k % 4));
      mma<T>(scores[2 * j], queries[k], b[0], b[1]);
      mma<T>(scores[2 * j + 1], queries[k], b[2], b[3]);
    }
  }
}

template <class T, int kSteps, int kBlocks>
__device__ __forceinline__ void gemm_pv(float (&sums)[kBlocks][4],
                                        const uint32_t (&weights)[kSteps][4], uint32_t values) {
#pragma unroll
  for (int k = 0; k < kSteps; ++k) {
#pragma unroll
    for (int j = 0; j < kBlocks / 2; ++j) {
      uint32_t b[4];
      ldmatrix_trans(b, values + j / 4 * kSteps * 2048 + ldmatrix_col_major(k, j % 4));
      mma<T>(sums[2 * j], weights[k], b[0], b[1]);
      mma<T>(sums[2 * j + 1], weights[k], b[2], b[3]);
    }
  }
}

template <class T, int kWidth>
__global__ void __launch_bounds__(128, Sm80Tiling<kWidth>::kResident)
    flash_attention_sm80(const Problem problem, const TileScheduler scheduler) {
  using Tiling = Sm80Tiling<kWidth>;
  constexpr int kKeys = Tiling::kKeys;
  constexpr DType kType = kIsHalf<T> ? DType::kFloat16 : DType::kBFloat16;
  QueryTile tile;
  if (!scheduler.start(problem, blockIdx.y, tile)) return;

  const int warp = threadIdx.x / 32, first_row = 16 * warp;
  const bool has_rows = first_row < tile.rows;
  const uint32_t stages = shared_address(shared_memory());
  char* own = shared_memory() + Tiling::kStageBytes + warp * kWarpRowsBytes<kWidth>;
  const auto fetch = [&](int stage, int first_key) {
    if (first_key >= tile.keys.end) return;
    const uint32_t to = stages + stage * Tiling::kStageBytes;
    load_kv_tile<kKeys, kWidth>(to, problem, tile, problem.k, problem.head_dim, first_key);
    load_kv_tile<kKeys, kWidth>(to + Tiling::kMatrixBytes, problem, tile, problem.v,
                                problem.value_dim, first_key);
    cp_async_commit();
  };

  fetch(0, tile.keys.begin);
  uint32_t queries[kWidth / 16][4];
  if (has_rows) load_queries<kWidth>(queries, own, problem, tile, first_row);
  OnlineSoftmax softmax(problem, tile, first_row);
  float sums[kWidth / 8][4] = {};

  for (int key = tile.keys.begin, stage = 0; key < tile.keys.end; key += kKeys, stage ^= 1) {
    cp_async_wait();
    __syncthreads();
    fetch(stage ^ 1, key + kKeys);
    if (!has_rows) continue;
    const uint32_t keys = stages + stage * Tiling::kStageBytes;
    float scores[kKeys / 8][4] = {};
    gemm_qk<T>(scores, queries, keys);
    softmax.update(problem, kType, tile, key, scores);
    softmax.rescale(sums);
    uint32_t weights[kKeys / 16][4];
    downcast_weights<T>(weights, scores);
    gemm_pv<T>(sums, weights, keys + Tiling::kMatrixBytes);
  }

  __syncthreads();
  if (!has_rows) return;
  softmax.normalize(sums);
  if (tile.splits > 1) {
    softmax.store_partial(scheduler, tile, sums, 1.0f);
  } else {
    store_output<T>(sums, own, problem, tile, first_row);
  }
}

}  // namespace ssmrt::cuda::attention
