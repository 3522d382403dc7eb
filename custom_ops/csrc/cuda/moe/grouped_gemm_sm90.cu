// The experts' grouped GEMM for Hopper: a persistent, warp-specialised kernel.
//
// A work tile is 256 rows of one expert's weights by a group of up to 192 tokens. The weights are
// wgmma's M and the tokens its N, so a small group takes a narrower instruction and is hardly
// padded. Each of two consumer warpgroups keeps 128 x N sums in registers. The producer warpgroup
// loads the weights by TMA, and gathers the tokens by cp.async. DRAM bounds the kernel up to about
// 150 tokens for each expert, and tensor cores from there on.
//
// Four stages fill shared memory, so the sums are stored straight from registers. For that, TMA
// interleaves the weights' rows so that a thread's features are neighbours.
#include "cuda/moe/grouped_gemm_sm90.cuh"

#include "cuda/arch/pdl.cuh"
#include "cuda/arch/tma.cuh"
#include "cuda/gemm/tma_pipeline.cuh"

namespace ssmrt::cuda::moe {
namespace {

constexpr int kConsumers = 2, kWeightBytes = 2 * kConsumers * kTileBytes;
constexpr int kStageBytes = kWeightBytes + kSm90GroupRows * 128;

struct Params {
  CUtensorMap weights[2];  // a consumer's two wgmma tiles; in a gated layer, gates and values
  GroupedGemm gemm;
  FastDivmod across;  // work tiles along N
  int max_tiles, steps;
  Ring ring;
  int evict, ahead;  // TEMP
};

// The neighbouring features that a thread holds. A consumer has 32 times as many.
SSMRT_INLINE int features_of_thread(const GroupedGemm& gemm) { return gemm.gated ? 2 : 4; }

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Calls visit(group, first feature) for each of this block's work tiles. The groups shrink along
// the list, so alternate waves go to the blocks in reverse.
template <class Visit>
__device__ __forceinline__ void for_each_tile(const Params& params, Visit visit) {
#pragma unroll 1
  for (int wave = 0;; ++wave) {
    int number = wave * gridDim.x + (wave % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (number >= params.max_tiles) return;
    const int feature =
        params.across.divmod(number) * kConsumers * 32 * features_of_thread(params.gemm);
    ExpertGroup group = params.gemm.groups[number];
    group.count = __shfl_sync(kFullMask, group.count, 0);  // or ptxas would serialise wgmma
    if (group.count == 0) return;
    visit(group, feature);
  }
}

// A thread copies 16 bytes of every 16th token. Rows past the group's end keep what they held,
// which reaches only sums that are not stored.
__device__ __forceinline__ void produce(const Params& params) {
  constexpr int kCopies = kSm90GroupRows / 16;
  const GroupedGemm& gemm = params.gemm;
  const int thread = threadIdx.x % 128, run = features_of_thread(gemm);
  const bool loads_weights = thread < 32 && elect_one();
  Stage stage(params.ring);
  for_each_tile(params, [&](const ExpertGroup& group, int feature) {
    uint32_t starts[kCopies];  // in units of 16 bytes
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int source = gemm.source(group.first + min(16 * i + thread / 8, group.count - 1));
      starts[i] = source * static_cast<uint32_t>(gemm.inputs.stride / 8);
    }
    const int rows = group.count - thread / 8, consumers = feature + 32 * run < gemm.n ? 2 : 1;
    const int first_warp = (group.expert * static_cast<int>(gemm.weight_rows()) + feature) / (8 * run);
#pragma unroll 1
    for (int step = 0; step < params.steps; ++step, stage.advance()) {
      stage.wait_empty();
      if (loads_weights) {
        mbarrier_arrive_expect_tx(stage.full(), consumers * 2 * kTileBytes);
        for (int tile = 0; tile < 2 * consumers; ++tile) {
          if (params.evict) tma_load_evict_first(stage.data() + tile * kTileBytes, params.weights[tile % 2], {first_warp + tile / 2 * 4, 0, step * kTileSide}, stage.full()); else  // TEMP
          tma_load(stage.data() + tile * kTileBytes, params.weights[tile % 2],
                   {first_warp + tile / 2 * 4, 0, step * kTileSide}, stage.full());
        }
      }
      if (params.ahead && step % 4 == 0 && (step + params.ahead) * 64 < gemm.k) {  // TEMP
        for (int r = thread; r < consumers * 128; r += 128) {
          const int64_t row = gemm.gated ? feature + r / 2 + r % 2 * gemm.n : feature + r;
          if ((gemm.gated ? feature + r / 2 : row) >= gemm.n) continue;
          asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(static_cast<const uint16_t*>(gemm.weights) + (group.expert * gemm.weight_rows() + row) * gemm.k + (step + params.ahead) * 64), "r"(min(512, 2 * int(gemm.k - (step + params.ahead) * 64))));
        }
      }
      const int vector = 8 * step + thread % 8;
      const uint4* from = static_cast<const uint4*>(gemm.inputs.data) + vector;
      const uint32_t to =
          shared_address(stage.data()) + kWeightBytes + swizzle_offset(thread / 8, thread % 8);
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        if (16 * i < rows) cp_async(to + 2048 * i, from + starts[i], 8 * vector < gemm.k);
      }
      cp_async_mbarrier_arrive(stage.full());
    }
  });
  cp_async_commit();
  cp_async_wait();
}

using Sums = float[2][kSm90GroupRows / 8][4];

template <class T, int kTokens>
__device__ __forceinline__ void mainloop(Sums& sums, Stage& stage, int consumer, int steps) {
  using Used = float[kTokens / 8][4];
  Used &first = reinterpret_cast<Used&>(sums[0]), &second = reinterpret_cast<Used&>(sums[1]);
  uint32_t last_stage = 0;
  fence_registers(first);
  fence_registers(second);
#pragma unroll 1
  for (int step = 0; step < steps; ++step, stage.advance()) {
    const char *weights = stage.data() + consumer * 2 * kTileBytes,
               *tokens = stage.data() + kWeightBytes;
    stage.wait_full();
    fence_proxy_async();
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const uint64_t b = tile_descriptor(tokens, 32 * k);
      wgmma<T, false>(first, tile_descriptor(weights, 32 * k), b, step + k > 0);
      wgmma<T, false>(second, tile_descriptor(weights, kTileBytes + 32 * k), b, step + k > 0);
    }
    wgmma_commit();
    wgmma_wait<1>();
    if (step > 0) mbarrier_arrive(last_stage);
    last_stage = stage.empty();
  }
  wgmma_wait<0>();
  fence_registers(first);
  fence_registers(second);
  mbarrier_arrive(last_stage);
}

// finish(a, b) turns two features' sums, one pair from each wgmma tile, into kRun outputs.
template <class T, int kRun, class Finish>
__device__ __forceinline__ void store(const GroupedGemm& gemm, const Sums& sums,
                                      const ExpertGroup& group, int first_feature, Finish finish) {
  const int feature = first_feature + threadIdx.x / 4 * kRun, first_row = 2 * (threadIdx.x % 4);
  if (feature >= gemm.n) return;
  T* to = static_cast<T*>(gemm.outputs) + (group.first + first_row) * gemm.n + feature;
  const int n = gemm.n;
#pragma unroll
  for (int j = 0; j < kSm90GroupRows / 8; ++j, to += 8 * n) {
    if (j % 4 == 0 && 8 * j >= group.count) return;
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      float outputs[kRun];
      finish(outputs, {sums[0][j][odd], sums[0][j][2 + odd]}, {sums[1][j][odd], sums[1][j][2 + odd]});
      if (8 * j + odd < group.count - first_row) store_floats(to + odd * n, outputs);
    }
  }
}

template <class T>
__device__ __forceinline__ void consume(const Params& params, int consumer) {
  const GroupedGemm& gemm = params.gemm;
  Stage stage(params.ring);
  Sums sums;
  for_each_tile(params, [&](const ExpertGroup& group, int feature) {
    const int count = group.count, steps = params.steps;
    if (count <= 32) {
      mainloop<T, 32>(sums, stage, consumer, steps);
    } else if (count <= 64) {
      mainloop<T, 64>(sums, stage, consumer, steps);
    } else if (count <= 96) {
      mainloop<T, 96>(sums, stage, consumer, steps);
    } else if (count <= 128) {
      mainloop<T, 128>(sums, stage, consumer, steps);
    } else if (count <= 144) {
      mainloop<T, 144>(sums, stage, consumer, steps);
    } else {
      mainloop<T, 192>(sums, stage, consumer, steps);
    }
    if (gemm.gated) {
      store<T, 2>(gemm, sums, group, feature, [](float (&y)[2], float2 gates, float2 values) {
        y[0] = silu(gates.x) * values.x;
        y[1] = silu(gates.y) * values.y;
      });
    } else if (gemm.activation == Activation::kRelu2) {
      store<T, 4>(gemm, sums, group, feature, [](float (&y)[4], float2 a, float2 b) {
        y[0] = a.x, y[1] = a.y, y[2] = b.x, y[3] = b.y;
        activate(Activation::kRelu2, y);
      });
    } else {
      store<T, 4>(gemm, sums, group, feature, [](float (&y)[4], float2 a, float2 b) {
        y[0] = a.x, y[1] = a.y, y[2] = b.x, y[3] = b.y;
      });
    }
  });
}

#endif

template <class T>
__global__ void __launch_bounds__(128 * (kConsumers + 1), 1)
    moe_grouped_gemm_sm90(const __grid_constant__ Params params) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const int warpgroup = __shfl_sync(kFullMask, threadIdx.x / 128, 0);
  if (threadIdx.x == 0) {
    for (const CUtensorMap& map : params.weights) prefetch_tensor_map(map);
    Stage stage(params.ring);
    for (int i = 0; i < params.ring.stages; ++i, stage.advance()) {
      mbarrier_init(stage.full(), 128 + 1);  // every thread's copies, and the TMA's bytes
      mbarrier_init(stage.empty(), 128 * kConsumers);
    }
    fence_mbarrier_init();
  }
  __syncthreads();
  pdl_wait();
  if (warpgroup < kConsumers) {
    setmaxnreg_inc<224>();
    consume<T>(params, warpgroup);
  } else {
    setmaxnreg_dec<56>();
    produce(params);
    pdl_launch_dependents();
  }
#endif
}

// In a wgmma tile, a thread has rows r and r + 8 of its warp's 16. Here those are two neighbouring
// features. The axes are K, r, the neighbour, and the warp, which runs on through all experts.
CUtensorMap interleaving_map(const GroupedGemm& gemm, int tile) {
  const cuuint64_t k = gemm.k, run = features_of_thread(gemm), row = 2 * k;
  const cuuint64_t skipped = tile * (gemm.gated ? gemm.n : 2);
  const cuuint64_t warps = (gemm.experts * gemm.weight_rows() - (gemm.gated ? skipped : 0)) / (8 * run);
  return make_tensor_map(static_cast<const char*>(gemm.weights) + skipped * row,
                         CU_TENSOR_MAP_DATA_TYPE_UINT16, {k, 8, 2, warps},
                         {run * row, row, 8 * run * row}, {kTileSide, 8, 2, 4},
                         CU_TENSOR_MAP_SWIZZLE_128B, getenv("X_PROMO") ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B : CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
}

}  // namespace

std::optional<Declined> grouped_sm90_declines(const Moe& op, const Context& context) {
  if (op.quantized || op.type == DType::kFloat32) return Declined::kType;
  if (!context.device().hopper) return Declined::kArchitecture;
  if (op.activation != (op.gated ? Activation::kSilu : Activation::kRelu2)) return Declined::kOption;
  if (op.width % 32 || op.hidden % 32 || op.hidden == 0) return Declined::kShape;
  if (std::max(op.width, op.hidden) > 1 << 17) return Declined::kTooLarge;  // for 32-bit offsets
  if (!aligned(16, op.x, op.w_in, op.w_out)) return Declined::kAlignment;
  return std::nullopt;
}

void run_grouped_sm90(const GroupedGemm& gemm, DType type, const Context& context) {
  const Device& device = context.device();
  Params params{{interleaving_map(gemm, 0), interleaving_map(gemm, 1)}, gemm};
  params.across = FastDivmod(ceil_div(gemm.n, kConsumers * 32 * features_of_thread(gemm)));
  params.max_tiles = gemm.max_groups(kSm90GroupRows) * params.across.value();
  params.evict = !!getenv("X_EVICT");  // TEMP
  params.ahead = getenv("X_AHEAD") ? atoi(getenv("X_AHEAD")) : 0;  // TEMP
  params.steps = ceil_div(gemm.k, kTileSide);
  params.ring = Ring::within(device.shared_memory, kStageBytes);
  with_16_bit_type(type, [&](auto element) {
    launch_pdl(moe_grouped_gemm_sm90<decltype(element)>, std::min(params.max_tiles, device.sm_count),
               128 * (kConsumers + 1), params.ring.bytes(), context, params);
  });
}

}  // namespace ssmrt::cuda::moe
