// A linear layer on a batch, for Hopper, whatever form its weights have. Unlike a library's
// product, it has its first weights loaded by the time that the kernel before it ends.
//
// A block takes 64 tokens, and each of its warpgroups some features. One more warp copies the
// inputs and weights into a ring of stages, 64 inputs to a step. Where there are too few features
// to fill the card, a cluster of blocks divides the inputs, and each of them adds up the others'
// sums for some of the tokens.
//
// A `Form` says that a warpgroup has kFeatures, whose weights take kBytes of a stage. Its
// describe() and corner() find those, and its multiply() empties the stages and sends the sums.
#pragma once

#include <cooperative_groups.h>

#include <algorithm>

#include "cuda/arch/pdl.cuh"
#include "cuda/arch/tma.cuh"
#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/tma_pipeline.cuh"

namespace ssmrt::cuda::batch {

inline constexpr int kTokens = kTileSide, kMostGroups = 4, kMostParts = 4;
inline constexpr int kRoomForANorm = 4096;  // bytes of shared memory
// The next kernel starts when this many are left to fetch. On an H100, a 2.7b model decodes eight
// sequences 5% slower if it starts after the last, and 3% if before the first.
inline constexpr int kLastSteps = 8;

struct Plan {
  int groups, parts;   // warpgroups in a block, and blocks in a cluster
  int features, runs;  // of a block, and the runs of 64 tokens in the layer
  int steps;           // of a block
  int64_t blocks;
  Ring ring;  // a stage has a tile of inputs, and then the weights; the sums follow the ring

  SSMRT_INLINE int pitch() const { return features + 8; }  // of a token's sums
  SSMRT_INLINE int sums_bytes() const { return kTokens * pitch() * sizeof(float); }
};

struct Job {
  CUtensorMap x, weights;
  Gemm gemm;
  Plan plan;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Blocks with the same weights are neighbours, so that L2 serves all but one of them.
class Block {
 public:
  __device__ __forceinline__ explicit Block(const Job& job)
      : plan(job.plan),
        job_(job),
        shift_(__ffs(plan.parts) - 1),
        part_(blockIdx.x & (plan.parts - 1)),
        first_feature_((blockIdx.x >> shift_) / plan.runs * plan.features),
        first_token_((blockIdx.x >> shift_) % plan.runs * kTokens) {}

  __device__ __forceinline__ int tokens() const {
    return min(static_cast<int>(job_.gemm.m) - first_token_, kTokens);
  }

  // These two are for one thread.
  template <class Form>
  __device__ __forceinline__ void start_filling() const {
    prefetch_tensor_map(job_.weights);
    prefetch_tensor_map(job_.x);
    Stage::init_barriers(plan.ring, 128 * plan.groups);
    Stage stage(plan.ring);
    for (int step = 0; step < plan.ring.stages; ++step, stage.advance()) {
      fetch_weights<Form>(stage, step);
    }
  }

  template <class Form>
  __device__ __forceinline__ void keep_filling() const {
    Stage stage(plan.ring);
    for (int step = 0; step < plan.steps; ++step, stage.advance()) {
      if (step == max(plan.steps - kLastSteps, 0)) pdl_launch_dependents();
      if (step >= plan.ring.stages) {
        stage.wait_until_emptied();
        fetch_weights<Form>(stage, step);
      }
      tma_load(stage.data(), job_.x, {first_token_, 0, first_input(step)}, stage.filled());
    }
  }

  // Where this block's sums for a token go, by feature. Part p finishes the tokens p, p + parts and
  // so on, and gets their sums as (part, token, feature).
  __device__ __forceinline__ float* sums_of(int token) const {
    return cooperative_groups::this_cluster().map_shared_rank(own_sums(),
                                                              token & (plan.parts - 1)) +
           ((part_ * kTokens + token) >> shift_) * plan.pitch();
  }

  // By the warpgroups, once the cluster has sent its sums.
  template <class Form>
  __device__ __forceinline__ void finish() const {
    constexpr int kRowsAtOnce = 4 * 128 / Form::kFeatures;
    const Gemm& gemm = job_.gemm;
    const int across = plan.features / 4, column = threadIdx.x % across * 4;
    const int feature = first_feature_ + column;
    if (feature >= gemm.n) return;
    float bias[4] = {};
    if (gemm.projection.bias) {
      load_floats(static_cast<const typename Form::Bias*>(gemm.projection.bias) + feature, bias);
    }
    for (int row = threadIdx.x / across; (row << shift_) + part_ < tokens(); row += kRowsAtOnce) {
      float totals[4] = {bias[0], bias[1], bias[2], bias[3]};
      for (int other = 0; other < plan.parts; ++other) {
        float share[4];
        load_floats(own_sums() + (other * (kTokens >> shift_) + row) * plan.pitch() + column,
                    share);
#pragma unroll
        for (int i = 0; i < 4; ++i) totals[i] += share[i];
      }
      write(gemm.y, first_token_ + (row << shift_) + part_, feature, totals);
    }
  }

  const Plan& plan;

 private:
  __device__ __forceinline__ int first_input(int step) const {
    return (part_ * plan.steps + step) * kTileSide;
  }
  __device__ __forceinline__ float* own_sums() const {
    return reinterpret_cast<float*>(shared_memory() + plan.ring.bytes());
  }

  template <class Form>
  __device__ __forceinline__ void fetch_weights(const Stage& stage, int step) const {
    mbarrier_arrive_expect_tx(stage.filled(), kTileBytes + plan.groups * Form::kBytes);
    const TmaCoord corner = Form::corner(first_feature_, first_input(step));
    char* to = stage.data() + kTileBytes;
    if (plan.runs > 1) return tma_load(to, job_.weights, corner, stage.filled());
    tma_load_evict_first(to, job_.weights, corner, stage.filled());
  }

  const Job& job_;
  int shift_, part_, first_feature_, first_token_;
};

#endif

template <class Form>
__global__ void __launch_bounds__(128 * kMostGroups + 32, 1)
    multiply(const __grid_constant__ Job job) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const Block block(job);
  const bool fills = __shfl_sync(kFullMask, threadIdx.x / 128, 0) == job.plan.groups;
  if (fills && elect_one()) block.start_filling<Form>();
  __syncthreads();
  cluster_sync<false>();  // a block must have started before it is sent sums
  pdl_wait();
  if (!fills) {
    Form::multiply(block);
  } else if (elect_one()) {
    block.keep_filling<Form>();
  }
  __syncwarp();
  job.plan.parts > 1 ? cluster_sync<true>() : __syncthreads();
  if (!fills) block.finish<Form>();
#endif
}

inline bool can_take(const Gemm& gemm, const Device& device) {
  return can_copy_boxes(gemm, device) && gemm.n % 4 == 0 && rows_start_at(4, gemm.y) &&
         aligned(16, gemm.projection.bias);
}

template <class Form>
Plan divide(const Gemm& gemm, int groups, int parts, const Device& device) {
  Plan plan{groups, parts, groups * Form::kFeatures};
  plan.runs = ceil_div(gemm.m, kTokens);
  plan.steps = ceil_div(gemm.k, kTileSide * parts);
  plan.blocks = plan.runs * ceil_div(gemm.n, plan.features) * parts;
  plan.ring = Ring::within(device.shared_memory - plan.sums_bytes() - kRoomForANorm,
                           kTileBytes + round_up(groups * Form::kBytes, 1024));
  plan.ring.stages = std::min(plan.ring.stages, plan.steps);
  return plan;
}

// Runs the division of least cost(plan) among those with up to `most_blocks`, if there is one.
template <class Form, class Cost>
bool run(const Gemm& gemm, int64_t most_blocks, const Cost& cost, const Context& context) {
  std::optional<Plan> best;
  for (int groups = 1; groups <= kMostGroups; ++groups) {
    for (int parts = 1; parts <= kMostParts; parts *= 2) {
      const Plan plan = divide<Form>(gemm, groups, parts, context.device());
      if (plan.blocks <= most_blocks && (!best || cost(plan) < cost(*best))) best = plan;
    }
  }
  if (!best) return false;
  const Rows x{gemm.x.data, gemm.x.stride};
  const Job job{make_matrix_tensor_map(x, gemm.m, gemm.k, kTokens),
                Form::describe(gemm, best->features), gemm, *best};
  launch_pdl_clusters(multiply<Form>, best->blocks, best->parts, 128 * best->groups + 32,
                      best->ring.bytes() + best->sums_bytes(), context, job);
  return true;
}

}  // namespace ssmrt::cuda::batch
