// A plain linear layer on up to 64 tokens, for Hopper. Memory bounds it. Unlike a library's
// product, it has its first weights loaded by the time that the kernel before it ends.
//
// A warpgroup multiplies all the tokens by 32 features, and those of a block share the inputs.
// Where there are too few features to fill the card, a cluster of blocks divides the inputs, and
// each of them adds up the others' sums for some of the tokens.
#include <cooperative_groups.h>

#include <algorithm>

#include "cuda/overlap.cuh"
#include "cuda/provider/formula.cuh"
#include "cuda/provider/kernels.h"
#include "cuda/provider/weight_streams.cuh"
#include "cuda/tile.cuh"

namespace ssmrt::cuda {
namespace {

constexpr int kTokens = kTileSide, kGroupFeatures = 32, kMostGroups = 4, kMostParts = 4,
              kStages = 5;
constexpr int kGroupBytes = kGroupFeatures * 128;

struct BatchPlan {
  int groups, parts;  // warpgroups in a block, and blocks in a cluster
  int steps;          // of 64 inputs, in a part
  int stages;

  SSMRT_INLINE int stage_bytes() const { return kTileBytes + groups * kGroupBytes; }
  SSMRT_INLINE int pitch() const { return groups * kGroupFeatures + 8; }  // of a token's sums
  SSMRT_INLINE int sums_at() const { return stages * stage_bytes(); }
  SSMRT_INLINE int bytes() const { return sums_at() + kTokens * pitch() * sizeof(float); }
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Starts sums += x weights^T, for a tile of inputs and 32 rows of a tile of weights.
template <class T>
__device__ __forceinline__ void start_product(float (&d)[16], uint32_t x, uint32_t weights) {
  const auto describe = [](uint32_t address) {  // 128-byte swizzle, 1024 bytes to eight rows on
    return uint64_t{0x4000004000010000} | (address & 0x3ffff) >> 4;
  };
#define SSMRT_FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SSMRT_PRODUCT(type)                                                                    \
  asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32." type "." type                     \
               " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, %16," \
               " %17, 1, 1, 1, 0, 0;"                                                          \
               : SSMRT_FOUR(0), SSMRT_FOUR(4), SSMRT_FOUR(8), SSMRT_FOUR(12)                   \
               : "l"(describe(x + 32 * k)), "l"(describe(weights + 32 * k))                    \
               : "memory")
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    if constexpr (kIsHalf<T>) {
      SSMRT_PRODUCT("f16");
    } else {
      SSMRT_PRODUCT("bf16");
    }
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
#undef SSMRT_PRODUCT
}

__device__ __forceinline__ void finish_product(float (&d)[16]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;"
               : SSMRT_FOUR(0), SSMRT_FOUR(4), SSMRT_FOUR(8), SSMRT_FOUR(12)::"memory");
#undef SSMRT_FOUR
}

// One thread's share of the copies into the stages.
template <class T>
class BatchCopier {
 public:
  __device__ __forceinline__ BatchCopier(const Linear& layer, const BatchPlan& plan, int feature,
                                         int first_input)
      : layer_(layer), plan_(plan), at_(first_input + threadIdx.x % 8 * 8) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {  // features past the last stand for the last
      const int64_t row = min(feature + weight_row(i), static_cast<int>(layer.features) - 1);
      weights_[i] = static_cast<const T*>(layer.projection.weight) + row * layer.inputs;
    }
  }

  __device__ __forceinline__ uint32_t stage(int slot) const {
    return shared_address(shared_memory()) + slot * plan_.stage_bytes();
  }

  __device__ __forceinline__ void fetch_weights(int step, int slot) const {
    const int at = at_ + kTileSide * step;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      copy_weights(stage(slot) + kTileBytes + piece_offset(weight_row(i), threadIdx.x % 8),
                   weights_[i] + at, at < static_cast<int>(layer_.inputs));
    }
  }

  // The rows of absent tokens keep whatever they hold, since their sums are never stored.
  __device__ __forceinline__ void fetch_inputs(int step, int slot) const {
    const int at = at_ + kTileSide * step;
#pragma unroll 1
    for (int token = threadIdx.x / 8; token < static_cast<int>(layer_.rows);
         token += blockDim.x / 8) {
      copy_async(stage(slot) + piece_offset(token, threadIdx.x % 8),
                 element<T>(layer_.x, token, at), at < static_cast<int>(layer_.inputs));
    }
  }

 private:
  static __device__ __forceinline__ int weight_row(int i) {
    return threadIdx.x / 8 + i * blockDim.x / 8;
  }

  const Linear& layer_;
  const BatchPlan& plan_;
  int at_;
  const T* weights_[2];
};

// Part p finishes the tokens p, p + parts and so on. It gets their sums as (part, token, feature).
template <class T>
__device__ __forceinline__ void add_parts(const Linear& layer, const BatchPlan& plan, int feature,
                                          const float (&sums)[16]) {
  const auto cluster = cooperative_groups::this_cluster();
  const int shift = __ffs(plan.parts) - 1, each = kTokens >> shift, part = cluster.block_rank();
  float* own = reinterpret_cast<float*>(shared_memory() + plan.sums_at());
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half;
    if (token >= layer.rows) break;
    float* to = cluster.map_shared_rank(own, token & (plan.parts - 1)) +
                (part * each + (token >> shift)) * plan.pitch() +
                threadIdx.x / 128 * kGroupFeatures + threadIdx.x % 4 * 2;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      *reinterpret_cast<float2*>(to + 8 * j) = {sums[4 * j + 2 * half], sums[4 * j + 2 * half + 1]};
    }
  }
  plan.parts > 1 ? cluster.sync() : __syncthreads();
  const int across = blockDim.x / 16, column = threadIdx.x % across * 4;
  if (feature + column >= layer.features) return;
  float bias[4] = {};
  if (layer.projection.bias) {
    load_floats(static_cast<const T*>(layer.projection.bias) + feature + column, bias);
  }
  for (int row = threadIdx.x / across; (row << shift) + part < layer.rows; row += 16) {
    float totals[4] = {bias[0], bias[1], bias[2], bias[3]};
    for (int other = 0; other < plan.parts; ++other) {
      float share[4];
      load_floats(own + (other * each + row) * plan.pitch() + column, share);
#pragma unroll
      for (int i = 0; i < 4; ++i) totals[i] += share[i];
    }
    write(layer.y, (row << shift) + part, feature + column, totals);
  }
}

#endif

template <class T>
__global__ void __launch_bounds__(128 * kMostGroups, 2)
    multiply_batch(const __grid_constant__ Linear layer, const __grid_constant__ BatchPlan plan) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const int feature = blockIdx.x / plan.parts * plan.groups * kGroupFeatures;
  const BatchCopier<T> copier(layer, plan, feature,
                              blockIdx.x % plan.parts * plan.steps * kTileSide);
  for (int step = 0; step < min(kStages - 1, plan.steps); ++step) copier.fetch_weights(step, step);
  // A block must have started before it is sent sums.
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;");
  wait_for_previous();
#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) {
    if (step < plan.steps) copier.fetch_inputs(step, step);
    commit_copies();
  }

  float sums[16] = {};
#pragma unroll 1
  for (int step = 0; step < plan.steps; ++step) {
    wait_copies<kStages - 2>();
    TileProducts<T, true>::publish();
    __syncthreads();
    const uint32_t stage = copier.stage(step % kStages);
    start_product<T>(sums, stage, stage + kTileBytes + threadIdx.x / 128 * kGroupBytes);
    if (const int next = step + kStages - 1; next < plan.steps) {
      copier.fetch_weights(next, next % kStages);
      copier.fetch_inputs(next, next % kStages);
    }
    commit_copies();
    finish_product(sums);
  }
  let_next_start();
  add_parts<T>(layer, plan, feature, sums);
#endif
}

// Of the divisions that fit the card at once, the one in which a block reads least.
std::optional<BatchPlan> plan_batch(const Linear& layer, const Device& device) {
  const int64_t steps = ceil_div(layer.inputs, kTileSide);
  const auto cost = [&](const BatchPlan& plan) {
    return plan.steps * (plan.groups * kGroupFeatures + layer.rows) + 64 * plan.parts;
  };
  std::optional<BatchPlan> best;
  for (int groups = 1; groups <= kMostGroups; ++groups) {
    for (int parts = 1; parts <= kMostParts; parts *= 2) {
      const int64_t blocks = ceil_div(layer.features, groups * kGroupFeatures) * parts;
      BatchPlan plan{groups, parts, static_cast<int>(ceil_div(steps, parts))};
      plan.stages = std::min(kStages, plan.steps);
      if (blocks > device.multiprocessors || plan.bytes() > device.shared_memory) continue;
      if (!best || cost(plan) < cost(*best)) best = plan;
    }
  }
  return best;
}

}  // namespace

bool run_batched(const Linear& layer, const Context& context) {
  if (!context.device().hopper || layer.x.type == DType::kFloat32 || layer.rows > kTokens ||
      layer.inputs % 8 || layer.inputs > 1 << 24 || layer.features % 4 ||
      !rows_start_at(8, layer.x) || !rows_start_at(4, layer.y) ||
      !aligned(16, layer.projection.weight, layer.projection.bias)) {
    return false;
  }
  const std::optional<BatchPlan> plan = plan_batch(layer, context.device());
  if (!plan) return false;
  const int64_t blocks = ceil_div(layer.features, plan->groups * kGroupFeatures) * plan->parts;
  with_16_bit_type(layer.x.type, [&](auto type) {
    launch_early_in_clusters(multiply_batch<decltype(type)>, blocks, plan->parts,
                             128 * plan->groups, plan->bytes(), context, layer, *plan);
  });
  return true;
}

}  // namespace ssmrt::cuda
