// 16-bit attention on Hopper's wgmma, for many queries with no mask or bias and heads up to 128.
//
// A block owns 128 rows. One warpgroup copies tiles of 128 keys and values into two rings, with
// cp.async because it follows a block table as easily as a stride. The other two keep 64 queries
// each and their sums in registers. Tensor cores and the exponential bound it about equally, so
// they are overlapped twice: a warpgroup weighs one tile while it adds the values of the one
// before, and the two warpgroups take turns to start their products.
#pragma once

#include "cuda/arch/mbarrier.cuh"
#include "cuda/attention/panels.cuh"
#include "cuda/attention/softmax.cuh"

namespace ssmrt::cuda::attention {

template <int kWidth>
struct WarpgroupTiling {
  static constexpr int kKeys = 128;
  static constexpr int kStages = 3;
  static constexpr int kPanelBytes = kKeys * 128;
  static constexpr int kMatrixBytes = kKeys * kWidth * 2;
  static constexpr int kQueriesAt = 2 * kStages * kMatrixBytes;
  static constexpr int kBarriersAt = kQueriesAt + 8 * kWarpRowsBytes<kWidth>;
  static constexpr int kSharedBytes = kBarriersAt + 2 * kStages * 16;
};

// One thread's place in the ring of keys (0) or of values (1). Each stage has a barrier that says
// it is full and one that says it is free.
template <class Tiling, int kWhich>
class Ring {
 public:
  static __device__ __forceinline__ void init() {
    for (Ring ring; ring.parity_ == 0; ring.advance()) {
      mbarrier_init(ring.full(), 128);
      mbarrier_init(ring.free(), 8);
    }
  }

  template <class Copy>
  __device__ __forceinline__ void fill(Copy copy) {
    mbarrier_wait(free(), parity_ ^ 1);
    copy(matrix());
    cp_async_mbarrier_arrive(full());
    advance();
  }

  __device__ __forceinline__ uint32_t acquire() const {
    mbarrier_wait(full(), parity_);
    return matrix();
  }

  __device__ __forceinline__ void release() {
    if (threadIdx.x % 32 == 0) mbarrier_arrive(free());
    advance();
  }

 private:
  __device__ __forceinline__ uint32_t matrix() const {
    return shared_address(shared_memory()) + (2 * stage_ + kWhich) * Tiling::kMatrixBytes;
  }
  __device__ __forceinline__ uint32_t full() const {
    return shared_address(shared_memory()) + Tiling::kBarriersAt + (2 * stage_ + kWhich) * 16;
  }
  __device__ __forceinline__ uint32_t free() const { return full() + 8; }
  __device__ __forceinline__ void advance() {
    if (++stage_ == Tiling::kStages) stage_ = 0, parity_ ^= 1;
  }

  int stage_ = 0, parity_ = 0;
};

template <int kWidth>
__device__ __forceinline__ void supply_tiles(const Problem& problem, const QueryTile& tile) {
  using Tiling = WarpgroupTiling<kWidth>;
  Ring<Tiling, 0> keys;
  Ring<Tiling, 1> values;
  for (int key = tile.keys.begin; key < tile.keys.end; key += Tiling::kKeys) {
    keys.fill([&](uint32_t to) {
      copy_keys<Tiling::kKeys, kWidth>(to, problem, tile, problem.k, problem.head_dim, key);
    });
    values.fill([&](uint32_t to) {
      copy_keys<Tiling::kKeys, kWidth>(to, problem, tile, problem.v, problem.value_dim, key);
    });
  }
  cp_async_commit();
  cp_async_wait();
}

template <class T, int kWidth>
__device__ __forceinline__ void consume_tiles(const Problem& problem, const Pass& pass,
                                              const QueryTile& tile) {
  using Tiling = WarpgroupTiling<kWidth>;
  constexpr int kKeys = Tiling::kKeys, kPanelBytes = Tiling::kPanelBytes;
  const int warp = threadIdx.x / 32 - 4, first_row = 16 * warp;
  const int own_turn = 1 + warp / 4, other_turn = 2 - warp / 4;
  char* own = shared_memory() + Tiling::kQueriesAt + warp * kWarpRowsBytes<kWidth>;

  uint32_t queries[kWidth / 16][4], weights[kKeys / 16][4];
  float scores[kKeys / 8][4], sums[kWidth / 8][4] = {};
  load_queries<kWidth>(queries, own, problem, tile, first_row);
  Softmax softmax(problem, tile, first_row);
  Ring<Tiling, 0> keys;
  Ring<Tiling, 1> values;

  const auto start_scores = [&](uint32_t matrix) {
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < kWidth / 16; ++k) {
      wgmma<T, false>(scores, queries[k],
                      wgmma_descriptor<kPanelBytes>(matrix, k / 4 * kPanelBytes + k % 4 * 32),
                      k > 0);
    }
    wgmma_commit();
  };
  const auto start_sums = [&](uint32_t matrix) {
    fence_registers(sums);
    fence_registers(weights);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k) {
      wgmma<T, true>(sums, weights[k], wgmma_descriptor<kPanelBytes>(matrix, k * 2048), true);
    }
    wgmma_commit();
  };
  const auto weigh = [&](int key) {
    fence_registers(scores);
    keys.release();
    softmax.weigh_plain(problem.scale, key, scores);
  };

  if (tile.keys.begin < tile.keys.end) {
    const uint32_t first_keys = keys.acquire();
    fence_proxy_async();
    start_scores(first_keys);
    if (own_turn == 2) named_barrier_arrive(other_turn, 256);
    wgmma_wait<0>();
    weigh(tile.keys.begin);
    narrow_weights<T>(weights, scores);

    for (int key = tile.keys.begin + kKeys; key < tile.keys.end; key += kKeys) {
      const uint32_t next_keys = keys.acquire(), last_values = values.acquire();
      fence_proxy_async();
      named_barrier_sync(own_turn, 256);
      start_scores(next_keys);
      start_sums(last_values);
      named_barrier_arrive(other_turn, 256);
      wgmma_wait<1>();
      weigh(key);
      // Waiting for keys is a loop, which keeps ptxas from moving the next line above the weighing.
      fence_registers(scores);
      if (key + kKeys < tile.keys.end) keys.acquire();
      wgmma_wait<0>();
      fence_registers(sums);
      fence_registers(weights);
      values.release();
      softmax.fade(sums);
      narrow_weights<T>(weights, scores);
    }

    const uint32_t last_values = values.acquire();
    fence_proxy_async();
    start_sums(last_values);
    if (own_turn == 1) named_barrier_sync(own_turn, 256);  // the turn that was given last
    wgmma_wait<0>();
    fence_registers(sums);
  }

  softmax.normalize(sums);
  if (tile.splits > 1) {
    softmax.store_partial(pass, tile, sums, kLn2);
  } else {
    store_means<T>(sums, own, problem, tile, first_row);
  }
}

template <class T, int kWidth>
__global__ void __launch_bounds__(384, 1)
    attend_by_warpgroups(const Problem problem, const Pass pass) {
  if constexpr (kCompilingForSm90) {
    QueryTile tile;
    if (!pass.find(problem, blockIdx.y, tile)) return;
    if (threadIdx.x == 0) Ring<WarpgroupTiling<kWidth>, 0>::init();
    if (threadIdx.x == 32) Ring<WarpgroupTiling<kWidth>, 1>::init();
    __syncthreads();
    if (threadIdx.x < 128) {
      setmaxnreg_dec<40>();
      supply_tiles<kWidth>(problem, tile);
    } else {
      setmaxnreg_inc<232>();
      consume_tiles<T, kWidth>(problem, pass, tile);
    }
  }
}

}  // namespace ssmrt::cuda::attention
