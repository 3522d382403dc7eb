// FlashAttention on wgmma, in fp16 or bf16, for many queries and no mask or bias.
//
// A block owns 128 rows of queries. The producer warpgroup loads tiles of keys and values with
// cp.async, which follows a block table as easily as a stride. Two consumer warpgroups each keep
// the outputs of 64 queries in registers. Tensor cores and the exponential bound the kernel about
// equally, so they overlap in two ways, as in FlashAttention-3: a consumer computes one tile's
// softmax during the last tile's P V, and the consumers ping-pong to start their GEMMs.
#pragma once

#include "cuda/arch/mbarrier.cuh"
#include "cuda/attention/panels.cuh"
#include "cuda/attention/softmax.cuh"

namespace ssmrt::cuda::attention {

// The outputs of wide heads take half of the registers, so their queries stay in shared memory.
template <int kWidth>
struct Sm90Tiling {
  static constexpr bool kIsWide = kWidth > 128;
  static constexpr int kKeys = kIsWide ? 80 : 128;
  static constexpr int kStages = kIsWide ? 2 : 3;
  static constexpr int kPanelBytes = kKeys * 128;
  static constexpr int kMatrixBytes = kKeys * kWidth * 2;
  static constexpr int kQueriesAt = 2 * kStages * kMatrixBytes;
  static constexpr int kBarriersAt = kQueriesAt + 8 * kWarpRowsBytes<kWidth>;
  static constexpr int kSharedBytes = kBarriersAt + 2 * kStages * 16;
};

// One thread's place in the pipeline of keys (0) or of values (1). Each stage has a full and an
// empty mbarrier.
template <class Tiling, int kWhich>
class Pipeline {
 public:
  static __device__ __forceinline__ void init() {
    for (Pipeline stage; stage.parity_ == 0; stage.advance()) {
      mbarrier_init(stage.full(), 128);
      mbarrier_init(stage.empty(), 8);
    }
  }

  template <class Copy>
  __device__ __forceinline__ void produce(Copy copy) {
    mbarrier_wait(empty(), parity_ ^ 1);
    copy(matrix());
    cp_async_mbarrier_arrive(full());
    advance();
  }

  __device__ __forceinline__ uint32_t consumer_wait() const {
    mbarrier_wait(full(), parity_);
    return matrix();
  }

  __device__ __forceinline__ void consumer_release() {
    if (threadIdx.x % 32 == 0) mbarrier_arrive(empty());
    advance();
  }

 private:
  __device__ __forceinline__ uint32_t matrix() const {
    return shared_address(shared_memory()) + (2 * stage_ + kWhich) * Tiling::kMatrixBytes;
  }
  __device__ __forceinline__ uint32_t full() const {
    return shared_address(shared_memory()) + Tiling::kBarriersAt + (2 * stage_ + kWhich) * 16;
  }
  __device__ __forceinline__ uint32_t empty() const { return full() + 8; }
  __device__ __forceinline__ void advance() {
    if (++stage_ == Tiling::kStages) stage_ = 0, parity_ ^= 1;
  }

  int stage_ = 0, parity_ = 0;
};

template <int kWidth, class... Arguments>
__device__ __forceinline__ void load_tile(const Arguments&... arguments) {
  if constexpr (Sm90Tiling<kWidth>::kIsWide) {
    gather_kv_tile<Sm90Tiling<kWidth>::kKeys, kWidth>(arguments...);
  } else {
    load_kv_tile<Sm90Tiling<kWidth>::kKeys, kWidth>(arguments...);
  }
}

template <int kWidth>
__device__ __forceinline__ void produce(const Problem& problem, const QueryTile& tile) {
  using Tiling = Sm90Tiling<kWidth>;
  Pipeline<Tiling, 0> keys;
  Pipeline<Tiling, 1> values;
  for (int key = tile.keys.begin; key < tile.keys.end; key += Tiling::kKeys) {
    keys.produce([&](uint32_t to) {
      load_tile<kWidth>(to, problem, tile, problem.k, problem.head_dim, key);
    });
    values.produce([&](uint32_t to) {
      load_tile<kWidth>(to, problem, tile, problem.v, problem.value_dim, key);
    });
  }
  cp_async_commit();
  cp_async_wait();
}

template <class T, int kWidth>
__device__ __forceinline__ void consume(const Problem& problem, const TileScheduler& scheduler,
                                        const QueryTile& tile) {
  using Tiling = Sm90Tiling<kWidth>;
  constexpr int kKeys = Tiling::kKeys, kPanelBytes = Tiling::kPanelBytes;
  const int warp = __shfl_sync(kFullMask, threadIdx.x / 32 - 4, 0), first_row = 16 * warp;
  const int own_barrier = 1 + warp / 4, other_barrier = 2 - warp / 4;
  const int warpgroup_barrier = 3 + warp / 4;
  char* query_panels = shared_memory() + Tiling::kQueriesAt + warp / 4 * 4 * kWarpRowsBytes<kWidth>;
  char* own = query_panels + warp % 4 * 16 * 128;

  uint32_t queries[kWidth / 16][4], weights[kKeys / 16][4];
  float scores[kKeys / 8][4], sums[kWidth / 8][4] = {};
  if constexpr (Tiling::kIsWide) {
    stage_queries<kWidth, 64>(own, problem, tile, first_row);
    fence_proxy_async();
    named_barrier_sync(warpgroup_barrier, 128);
  } else {
    load_queries<kWidth, 64>(queries, own, problem, tile, first_row);
  }
  OnlineSoftmax softmax(problem, tile, first_row);
  Pipeline<Tiling, 0> keys;
  Pipeline<Tiling, 1> values;

  const auto start_qk = [&](uint32_t matrix) {
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < kWidth / 16; ++k) {
      const uint64_t b = wgmma_descriptor<kPanelBytes>(matrix, k / 4 * kPanelBytes + k % 4 * 32);
      if (Tiling::kIsWide) {
        wgmma<T, false>(scores, tile_descriptor(query_panels, k / 4 * kTileBytes + k % 4 * 32), b,
                        k > 0);
      } else {
        wgmma<T, false>(scores, queries[k], b, k > 0);
      }
    }
    wgmma_commit();
  };
  const auto start_pv = [&](uint32_t matrix) {
    fence_registers(sums);
    fence_registers(weights);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k) {
      wgmma<T, true>(sums, weights[k], wgmma_descriptor<kPanelBytes>(matrix, k * 2048), true);
    }
    wgmma_commit();
  };
  const auto softmax_of = [&](int key) {
    fence_registers(scores);
    keys.consumer_release();
    softmax.update_unmasked(problem.scale, key, scores);
  };

  if (tile.keys.begin < tile.keys.end) {
    const uint32_t first_keys = keys.consumer_wait();
    fence_proxy_async();
    start_qk(first_keys);
    if (own_barrier == 2) named_barrier_arrive(other_barrier, 256);
    wgmma_wait<0>();
    softmax_of(tile.keys.begin);
    downcast_weights<T>(weights, scores);

    for (int key = tile.keys.begin + kKeys; key < tile.keys.end; key += kKeys) {
      const uint32_t next_keys = keys.consumer_wait(), last_values = values.consumer_wait();
      fence_proxy_async();
      named_barrier_sync(own_barrier, 256);
      start_qk(next_keys);
      start_pv(last_values);
      named_barrier_arrive(other_barrier, 256);
      wgmma_wait<1>();
      softmax_of(key);
      // The wait for keys is a loop, which keeps ptxas from moving wgmma_wait above the softmax.
      fence_registers(scores);
      if (key + kKeys < tile.keys.end) keys.consumer_wait();
      wgmma_wait<0>();
      fence_registers(sums);
      fence_registers(weights);
      values.consumer_release();
      softmax.rescale(sums);
      downcast_weights<T>(weights, scores);
    }

    const uint32_t last_values = values.consumer_wait();
    fence_proxy_async();
    start_pv(last_values);
    if (own_barrier == 1) named_barrier_sync(own_barrier, 256);  // matches the last arrival
    wgmma_wait<0>();
    fence_registers(sums);
  }

  softmax.normalize(sums);
  if (tile.splits > 1) {
    softmax.store_partial(scheduler, tile, sums, kLn2);
  } else {
    if (Tiling::kIsWide) named_barrier_sync(warpgroup_barrier, 128);  // wgmma has read the queries
    store_output<T, 64>(sums, own, problem, tile, first_row);
  }
}

template <class T, int kWidth>
__global__ void __launch_bounds__(384, 1)
    flash_attention_sm90(const Problem problem, const TileScheduler scheduler) {
  if constexpr (kCompilingForSm90) {
    QueryTile tile;
    if (!scheduler.start(problem, blockIdx.y, tile)) return;
    if (threadIdx.x == 0) Pipeline<Sm90Tiling<kWidth>, 0>::init();
    if (threadIdx.x == 32) Pipeline<Sm90Tiling<kWidth>, 1>::init();
    __syncthreads();
    if (threadIdx.x < 128) {
      setmaxnreg_dec<40>();
      produce<kWidth>(problem, tile);
    } else {
      setmaxnreg_inc<232>();
      consume<T, kWidth>(problem, scheduler, tile);
    }
  }
}

}  // namespace ssmrt::cuda::attention
