// Loads and stores of 16-bit queries, keys, values and outputs through shared memory.
//
// A matrix is held as panels of 64 columns, each swizzled by swizzle_offset(). Heads are padded
// with zeros to kWidth. Rows that do not exist are zeros too, since unwritten rows of the KV cache
// may hold NaN, which a weight of zero would not hide.
#pragma once

#include "cuda/arch/mma_tile.cuh"
#include "cuda/attention/tile_scheduler.cuh"

namespace ssmrt::cuda::attention {

// Starts copying this thread's vectors of one row of `size` elements, or zeros if `size` is 0.
// Eight neighbouring threads copy a row.
template <int kRows, int kWidth>
__device__ __forceinline__ void copy_row(uint32_t to, int row, const uint16_t* from, int size) {
  const int vector = threadIdx.x % 8;
#pragma unroll
  for (int panel = 0; panel < kWidth / 64; ++panel) {
    cp_async(to + panel * kRows * 128 + swizzle_offset(row, vector), from + 64 * panel + 8 * vector,
             64 * panel + 8 * vector < size);
  }
}

// Starts copying a tile of keys or values, by 128 threads. Most runs of 64 rows are whole and in
// one page, and need only one address.
template <int kKeys, int kWidth>
__device__ __forceinline__ void load_kv_tile(uint32_t to, const Problem& problem,
                                             const QueryTile& tile, const Rows& source, int size,
                                             int first_key) {
  constexpr int kRun = kKeys < 64 ? kKeys : 64;
  static_assert(kKeys % kRun == 0);
  const int row = threadIdx.x % 128 / 8;
  const auto address = [&](int key) {
    return source.row<uint16_t>(0) + tile.key_offset(problem, source, size, key);
  };
#pragma unroll
  for (int run = 0; run < kKeys; run += kRun) {
    const int first = first_key + run;
    if (first + kRun <= tile.keys.end && problem.evenly_spaced(first, kRun)) {
      const uint16_t* from = address(first + row);
#pragma unroll
      for (int i = 0; i < kRun; i += 16, from += 16 * source.stride) {
        copy_row<kKeys, kWidth>(to + (run + i) * 128, row, from, size);
      }
    } else {
#pragma unroll 1
      for (int i = 0; i < kRun; i += 16) {
        const int key = first + i + row;
        copy_row<kKeys, kWidth>(to + (run + i) * 128, row, address(min(key, tile.keys.end - 1)),
                                key < tile.keys.end ? size : 0);
      }
    }
  }
}

// The same for tiles that always straddle pages. Each row looks up its own, without a branch.
template <int kKeys, int kWidth>
__device__ __forceinline__ void gather_kv_tile(uint32_t to, const Problem& problem,
                                               const QueryTile& tile, const Rows& source, int size,
                                               int first_key) {
  const int row = threadIdx.x % 128 / 8;
  const uint16_t* from[kKeys / 16];
#pragma unroll
  for (int i = 0; i < kKeys; i += 16) {
    const int key = min(first_key + i + row, tile.keys.end - 1);
    from[i / 16] = source.row<uint16_t>(0) + tile.key_offset(problem, source, size, key);
  }
#pragma unroll
  for (int i = 0; i < kKeys; i += 16) {
    copy_row<kKeys, kWidth>(to + i * 128, row, from[i / 16],
                            first_key + i + row < tile.keys.end ? size : 0);
  }
}

template <int kWidth>
inline constexpr int kWarpRowsBytes = 16 * kWidth * 2;

// Copies a warp's 16 queries to `own`, its rows of panels that have kPanelRows. It waits for all of
// the thread's copies.
template <int kWidth, int kPanelRows>
__device__ __forceinline__ void stage_queries(char* own, const Problem& problem,
                                              const QueryTile& tile, int first_row) {
#pragma unroll
  for (int first = 0; first < 16; first += 4) {
    const int row = first + threadIdx.x % 32 / 8;
    const uint16_t* from = problem.q.row<uint16_t>(0) + tile.q_offset(problem, first_row + row);
    copy_row<kPanelRows, kWidth>(shared_address(own), row, from, problem.head_dim);
  }
  cp_async_commit();
  cp_async_wait();
}

// The same, and then loads them as A fragments.
template <int kWidth, int kPanelRows = 16>
__device__ __forceinline__ void load_queries(uint32_t (&queries)[kWidth / 16][4], char* own,
                                             const Problem& problem, const QueryTile& tile,
                                             int first_row) {
  stage_queries<kWidth, kPanelRows>(own, problem, tile, first_row);
  __syncwarp();
#pragma unroll
  for (int k = 0; k < kWidth / 16; ++k) {
    ldmatrix(queries[k],
             shared_address(own) + k / 4 * kPanelRows * 128 + ldmatrix_col_major(0, k % 4));
  }
  __syncwarp();
}

// The softmax weights as A fragments, one for each 16 keys.
template <class T, int kBlocks>
__device__ __forceinline__ void downcast_weights(uint32_t (&weights)[kBlocks / 2][4],
                                                 const float (&scores)[kBlocks][4]) {
#pragma unroll
  for (int j = 0; j < kBlocks; ++j) {
    weights[j / 2][2 * (j % 2)] = pack<T>(scores[j][0], scores[j][1]);
    weights[j / 2][2 * (j % 2) + 1] = pack<T>(scores[j][2], scores[j][3]);
  }
}

// Writes a warp's 16 rows of y 16 bytes at a time, staged where its queries were.
template <class T, int kPanelRows = 16, int kBlocks>
__device__ __forceinline__ void store_output(const float (&output)[kBlocks][4], char* own,
                                             const Problem& problem, const QueryTile& tile,
                                             int first_row) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int j = 0; j < kBlocks; ++j) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      char* vector = own + j / 8 * kPanelRows * 128 + swizzle_offset(lane / 4 + 8 * half, j % 8);
      reinterpret_cast<uint32_t*>(vector)[lane % 4] =
          pack<T>(output[j][2 * half], output[j][2 * half + 1]);
    }
  }
  __syncwarp();
#pragma unroll
  for (int first = 0; first < 16; first += 4) {
    const int row = first + lane / 8;
    T* to = static_cast<T*>(problem.y) + tile.y_offset(problem, first_row + row);
#pragma unroll
    for (int panel = 0; panel < kBlocks / 8; ++panel) {
      const int column = 64 * panel + 8 * (lane % 8);
      if (first_row + row < tile.rows && column < problem.value_dim) {
        Vector<T, 8>::load(own + panel * kPanelRows * 128 + swizzle_offset(row, lane % 8))
            .store(to + column);
      }
    }
  }
}

}  // namespace ssmrt::cuda::attention
