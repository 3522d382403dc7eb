// The general attention kernel: any type, head size and alignment, with fp32's accuracy throughout.
//
// A block of four warps owns 64 rows of queries, 16 in each warp. Queries, keys and values are
// upcast into shared memory and multiplied by 3xTF32. There is one buffer of keys and one of
// values, and each is refilled while the other is in use.
#pragma once

#include "cuda/arch/mma_3xtf32.cuh"
#include "cuda/attention/softmax.cuh"

namespace ssmrt::cuda::attention {

template <int kWidth>
struct Fp32Tiling {
  static constexpr int kKeys = kWidth > 128 ? 16 : 32;  // keeps a block within sm_86's 99 KB
  static constexpr int kResident = kWidth > 128 ? 2 : kWidth > 64 ? 3 : 4;
  static constexpr int kPitch = kWidth + 4;  // spreads eight rows over all banks
  static constexpr int kSharedBytes = (64 + 2 * kKeys) * kPitch * 4;
};

// Fills kRows rows with the first `rows` of `source`, padded with zeros. Aligned fp32 rows are
// copied asynchronously.
template <int kRows, int kWidth, class Offset>
__device__ __forceinline__ void upcast_rows(float* to, DType type, const Rows& source, int rows,
                                            int size, Offset offset) {
  const bool is_vectorised = type == DType::kFloat32 && size % 4 == 0 && source.stride % 4 == 0 &&
                             reinterpret_cast<uintptr_t>(source.data) % 16 == 0;
#pragma unroll 1
  for (int row = threadIdx.x / 8; row < kRows; row += 16) {
    const int64_t start = offset(min(row, rows - 1));
    const int valid = row < rows ? size : 0;
    float* line = to + row * Fp32Tiling<kWidth>::kPitch;
    if (is_vectorised) {
#pragma unroll
      for (int first = 0; first < kWidth; first += 32) {
        const int column = first + threadIdx.x % 8 * 4;
        cp_async(shared_address(line + column), source.row<float>(0) + start + column,
                 column < valid);
      }
    } else {
#pragma unroll 2
      for (int column = threadIdx.x % 8; column < kWidth; column += 8) {
        line[column] = column < valid ? read(type, source, 0, start + column) : 0.0f;
      }
    }
  }
  cp_async_commit();
}

template <int kPitch, int kBlocks>
__device__ __forceinline__ void gemm_qk_fp32(float (&scores)[kBlocks][4], const float* queries,
                                             const float* keys, int head_dim) {
  const int lane = threadIdx.x % 32;
  queries += lane % 16 * kPitch + lane / 16 * 4;
  keys += (lane % 8 + lane / 16 * 8) * kPitch + lane / 8 % 2 * 4;
#pragma unroll 2
  for (int column = 0; column < head_dim; column += 8) {
    uint32_t a[4], b[4];
    ldmatrix(a, shared_address(queries + column));
    const Tf32Split<4> left(a);
#pragma unroll
    for (int j = 0; j < kBlocks; j += 2) {
      ldmatrix(b, shared_address(keys + 8 * j * kPitch + column));
      mma_3xtf32(scores[j], left, Tf32Split<2>({b[0], b[1]}));
      mma_3xtf32(scores[j + 1], left, Tf32Split<2>({b[2], b[3]}));
    }
  }
}

// The order of the terms is free, so keys 2 i and 2 i + 1 are taken as terms i and i + 4, which
// is where the weights already are.
template <int kPitch, int kSteps, int kBlocks>
__device__ __forceinline__ void gemm_pv_fp32(float (&sums)[kBlocks][4],
                                             const float (&weights)[kSteps][4],
                                             const float* values) {
  const int lane = threadIdx.x % 32;
  const auto* bits = reinterpret_cast<const uint32_t*>(values) + lane % 4 * 2 * kPitch + lane / 4;
#pragma unroll
  for (int k = 0; k < kSteps; ++k) {
    const Tf32Split<4> left({__float_as_uint(weights[k][0]), __float_as_uint(weights[k][2]),
                             __float_as_uint(weights[k][1]), __float_as_uint(weights[k][3])});
#pragma unroll
    for (int j = 0; j < kBlocks; ++j) {
      const uint32_t* at = bits + 8 * k * kPitch + 8 * j;
      mma_3xtf32(sums[j], left, Tf32Split<2>({at[0], at[kPitch]}));
    }
  }
}

// Writes a warp's rows of y, by way of the memory of its queries.
template <int kPitch, int kBlocks>
__device__ __forceinline__ void store_output_fp32(const float (&output)[kBlocks][4], float* own,
                                                  const Problem& problem, const QueryTile& tile,
                                                  int first_row) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int j = 0; j < kBlocks; ++j) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      own[(lane / 4 + i / 2 * 8) * kPitch + 8 * j + lane % 4 * 2 + i % 2] = output[j][i];
    }
  }
  __syncwarp();
#pragma unroll 1
  for (int row = 0; row < min(16, tile.rows - first_row); ++row) {
    const int64_t start = tile.y_offset(problem, first_row + row);
#pragma unroll 1
    for (int column = lane; column < problem.value_dim; column += 32) {
      write(problem.type, problem.y, start + column, own[row * kPitch + column]);
    }
  }
}

template <int kWidth>
__global__ void __launch_bounds__(128, Fp32Tiling<kWidth>::kResident)
    flash_attention_fp32(const Problem problem, const TileScheduler scheduler) {
  constexpr int kKeys = Fp32Tiling<kWidth>::kKeys, kPitch = Fp32Tiling<kWidth>::kPitch;
  QueryTile tile;
  if (!scheduler.start(problem, blockIdx.y, tile)) return;

  const int first_row = threadIdx.x / 32 * 16;
  const bool has_rows = first_row < tile.rows;
  float* queries = reinterpret_cast<float*>(shared_memory());
  float *keys = queries + 64 * kPitch, *values = keys + kKeys * kPitch;
  const auto fetch = [&](float* to, const Rows& source, int size, int first_key) {
    if (first_key >= tile.keys.end) return;
    upcast_rows<kKeys, kWidth>(
        to, problem.type, source, tile.keys.end - first_key, size,
        [&](int row) { return tile.key_offset(problem, source, size, first_key + row); });
  };
  const auto wait_for_loads = [] {
    cp_async_wait();
    __syncthreads();
  };

  upcast_rows<64, kWidth>(queries, problem.type, problem.q, tile.rows, problem.head_dim,
                          [&](int row) { return tile.q_offset(problem, row); });
  fetch(keys, problem.k, problem.head_dim, tile.keys.begin);
  OnlineSoftmax softmax(problem, tile, first_row);
  float sums[kWidth / 8][4] = {};
  wait_for_loads();

  for (int key = tile.keys.begin; key < tile.keys.end; key += kKeys) {
    fetch(values, problem.v, problem.value_dim, key);
    float scores[kKeys / 8][4] = {};
    if (has_rows) {
      gemm_qk_fp32<kPitch>(scores, queries + first_row * kPitch, keys, problem.head_dim);
      softmax.update(problem, problem.type, tile, key, scores);
      softmax.rescale(sums);
    }
    wait_for_loads();
    fetch(keys, problem.k, problem.head_dim, key + kKeys);
    if (has_rows) gemm_pv_fp32<kPitch>(sums, scores, values);
    wait_for_loads();
  }

  if (!has_rows) return;
  softmax.normalize(sums);
  if (tile.splits > 1) {
    softmax.store_partial(scheduler, tile, sums, 1.0f);
  } else {
    store_output_fp32<kPitch>(sums, queries + first_row * kPitch, problem, tile, first_row);
  }
}

}  // namespace ssmrt::cuda::attention
