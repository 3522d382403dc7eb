// A warp-specialised split-K GEMM for Hopper, in tiles of 64 rows, on weights of any format. Unlike
// cuBLAS, it loads its first weights under PDL, before the previous kernel has ended.
//
// A block takes 64 rows of x, and each of its consumer warpgroups a part of N. One producer warp
// loads x and the weights by TMA, 64 of K to a stage. Where N is too small to fill the GPU, a
// cluster of blocks splits K, and each block reduces some of the rows through distributed shared
// memory.
//
// A `Format` gives a warpgroup kFeatures of N, whose weights take kBytes of a stage. Its
// tensor_map() and coordinates() locate those, and its consume() is the consumers' main loop.
#pragma once

#include <cooperative_groups.h>

#include <algorithm>

#include "cuda/arch/pdl.cuh"
#include "cuda/arch/tma.cuh"
#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/kernels.h"
#include "cuda/gemm/tma_pipeline.cuh"

namespace ssmrt::cuda::small_m {

inline constexpr int kTokens = kTileSide, kMaxGroups = 4, kMaxSplits = 4;
inline constexpr int kRoomForANorm = 4096;  // bytes of shared memory, so that a norm can overlap
// The next kernel starts when this many K steps are left to load. On an H100, a 2.7b model decodes
// eight sequences 5% slower if it starts after the last, and 3% if before the first.
inline constexpr int kLastSteps = 8;

struct Plan {
  int groups, splits;     // warpgroups in a block, and blocks in a cluster
  int features, m_tiles;  // a block's share of N, and the tiles of 64 rows along M
  int steps;              // of a block
  int64_t blocks;
  Ring ring;  // a stage has a tile of inputs, and then the weights; the sums follow the ring

  SSMRT_INLINE int pitch() const { return features + 8; }  // of a token's sums
  SSMRT_INLINE int sums_bytes() const { return kTokens * pitch() * sizeof(float); }
};

struct Params {
  CUtensorMap x, weights;
  Gemm gemm;
  Plan plan;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Blocks with the same weights are neighbours, so that L2 serves all but one of them.
class Block {
 public:
  __device__ __forceinline__ explicit Block(const Params& params)
      : plan(params.plan),
        params_(params),
        shift_(__ffs(plan.splits) - 1),
        split_(blockIdx.x & (plan.splits - 1)),
        first_feature_((blockIdx.x >> shift_) / plan.m_tiles * plan.features),
        first_token_((blockIdx.x >> shift_) % plan.m_tiles * kTokens) {}

  __device__ __forceinline__ int tokens() const {
    return min(static_cast<int>(params_.gemm.m) - first_token_, kTokens);
  }

  // The producer thread calls these two, before and after pdl_wait().
  template <class Format>
  __device__ __forceinline__ void start_producing() const {
    prefetch_tensor_map(params_.weights);
    prefetch_tensor_map(params_.x);
    Stage::init_barriers(plan.ring, 128 * plan.groups);
    Stage stage(plan.ring);
    for (int step = 0; step < plan.ring.stages; ++step, stage.advance()) {
      fetch_weights<Format>(stage, step);
    }
  }

  template <class Format>
  __device__ __forceinline__ void produce() const {
    Stage stage(plan.ring);
    for (int step = 0; step < plan.steps; ++step, stage.advance()) {
      if (step == max(plan.steps - kLastSteps, 0)) pdl_launch_dependents();
      if (step >= plan.ring.stages) {
        stage.wait_empty();
        fetch_weights<Format>(stage, step);
      }
      tma_load(stage.data(), params_.x, {first_token_, 0, first_input(step)}, stage.full());
    }
  }

  // Where this block's sums for a token go, by feature. Split p finishes the tokens p, p + parts
  // and so on, and gets their sums as (split, token, feature).
  __device__ __forceinline__ float* sums_of(int token) const {
    return cooperative_groups::this_cluster().map_shared_rank(own_sums(),
                                                              token & (plan.splits - 1)) +
           ((split_ * kTokens + token) >> shift_) * plan.pitch();
  }

  // Called by the consumers, once the cluster has sent its sums.
  template <class Format>
  __device__ __forceinline__ void finish() const {
    constexpr int kRowsAtOnce = 4 * 128 / Format::kFeatures;
    const Gemm& gemm = params_.gemm;
    const int across = plan.features / 4, column = threadIdx.x % across * 4;
    const int feature = first_feature_ + column;
    if (feature >= gemm.n) return;
    float bias[4] = {};
    if (gemm.projection.bias) {
      load_floats(static_cast<const typename Format::Bias*>(gemm.projection.bias) + feature, bias);
    }
    for (int row = threadIdx.x / across; (row << shift_) + split_ < tokens(); row += kRowsAtOnce) {
      const int token = first_token_ + (row << shift_) + split_;
      float totals[4] = {};
      read(gemm.other, token, feature, totals);
#pragma unroll
      for (int i = 0; i < 4; ++i) totals[i] += bias[i];
      for (int other = 0; other < plan.splits; ++other) {
        float share[4];
        load_floats(own_sums() + (other * (kTokens >> shift_) + row) * plan.pitch() + column,
                    share);
#pragma unroll
        for (int i = 0; i < 4; ++i) totals[i] += share[i];
      }
      write(gemm.y, token, feature, totals);
    }
  }

  const Plan& plan;

 private:
  __device__ __forceinline__ int first_input(int step) const {
    return (split_ * plan.steps + step) * kTileSide;
  }
  __device__ __forceinline__ float* own_sums() const {
    return reinterpret_cast<float*>(shared_memory() + plan.ring.bytes());
  }

  template <class Format>
  __device__ __forceinline__ void fetch_weights(const Stage& stage, int step) const {
    mbarrier_arrive_expect_tx(stage.full(), kTileBytes + plan.groups * Format::kBytes);
    const TmaCoord at = Format::coordinates(first_feature_, first_input(step));
    char* to = stage.data() + kTileBytes;
    if (plan.m_tiles > 1) return tma_load(to, params_.weights, at, stage.full());
    tma_load_evict_first(to, params_.weights, at, stage.full());
  }

  const Params& params_;
  int shift_, split_, first_feature_, first_token_;
};

#endif

template <class Format>
__global__ void __launch_bounds__(128 * kMaxGroups + 32, 1)
    gemm_small_m_sm90(const __grid_constant__ Params params) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const Block block(params);
  const bool is_producer = __shfl_sync(kFullMask, threadIdx.x / 128, 0) == params.plan.groups;
  if (is_producer && elect_one()) block.start_producing<Format>();
  __syncthreads();
  cluster_sync<false>();  // a block must have started before it is sent sums
  pdl_wait();
  if (!is_producer) {
    Format::consume(block);
  } else if (elect_one()) {
    block.produce<Format>();
  }
  __syncwarp();
  params.plan.splits > 1 ? cluster_sync<true>() : __syncthreads();
  if (!is_producer) block.finish<Format>();
#endif
}

inline std::optional<Declined> declines(const Gemm& gemm, const Device& device) {
  if (const auto declined = tma_declines(gemm, device)) return declined;
  if (gemm.norm.present || !(gemm.epilogue.is_identity() || only_adds(gemm)))
    return Declined::kOption;
  if (gemm.n % 4) return Declined::kShape;
  if (!rows_start_at(4, gemm.y) || !rows_start_at(4, gemm.other) ||
      !aligned(16, gemm.projection.bias))
    return Declined::kAlignment;
  return std::nullopt;
}

template <class Format>
Plan make_plan(const Gemm& gemm, int groups, int splits, const Device& device) {
  Plan plan{groups, splits, groups * Format::kFeatures};
  plan.m_tiles = ceil_div(gemm.m, kTokens);
  plan.steps = ceil_div(gemm.k, kTileSide * splits);
  plan.blocks = plan.m_tiles * ceil_div(gemm.n, plan.features) * splits;
  plan.ring = Ring::within(device.shared_memory - plan.sums_bytes() - kRoomForANorm,
                           kTileBytes + round_up(groups * Format::kBytes, 1024));
  plan.ring.stages = std::min(plan.ring.stages, plan.steps);
  return plan;
}

// The plan of least cost(plan) among those with up to `max_blocks`, if there is one.
template <class Format, class Cost>
std::optional<Plan> cheapest_plan(const Gemm& gemm, int64_t max_blocks, const Cost& cost,
                                  const Device& device) {
  std::optional<Plan> best;
  for (int groups = 1; groups <= kMaxGroups; ++groups) {
    for (int splits = 1; splits <= kMaxSplits; splits *= 2) {
      const Plan plan = make_plan<Format>(gemm, groups, splits, device);
      if (plan.blocks <= max_blocks && (!best || cost(plan) < cost(*best))) best = plan;
    }
  }
  return best;
}

template <class Format>
void run(const Gemm& gemm, const Plan& plan, const Context& context) {
  const Rows x{gemm.x.data, gemm.x.stride};
  const Params params{make_matrix_tensor_map(x, gemm.m, gemm.k, kTokens),
                      Format::tensor_map(gemm, plan.features), gemm, plan};
  launch_pdl_clusters(gemm_small_m_sm90<Format>, plan.blocks, plan.splits, 128 * plan.groups + 32,
                      plan.ring.bytes() + plan.sums_bytes(), context, params);
}

}  // namespace ssmrt::cuda::small_m
