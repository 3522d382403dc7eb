// The experts' grouped GEMM for Hopper: a persistent, warp-specialised kernel.
//
// A work tile is 256 rows of one expert's weights by a group of up to 192 tokens. The weights are
// wgmma's M and the tokens its N, so a small group takes a narrower instruction and is hardly
// padded. Each of two consumer warpgroups keeps 128 x N sums in registers. In the producer
// warpgroup, one warp drives TMA, and the others gather the first layer's tokens by cp.async. DRAM
// bounds the kernel up to about 150 tokens for each expert, and tensor cores from there on.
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
constexpr int kBoxRows = 32;
constexpr int kStageBytes = kWeightBytes + kSm90GroupRows * 128;

struct Params {
  CUtensorMap weights[2];  // a consumer's two wgmma tiles; in a gated layer, gates and values
  CUtensorMap inputs;
  GroupedGemm gemm;
  FastDivmod across;  // work tiles along N
  int max_tiles, steps;
  Ring ring;
};

// The neighbouring features that a thread holds. A consumer has 32 times as many.
SSMRT_INLINE int features_of_thread(const GroupedGemm& gemm) { return gemm.gated ? 2 : 4; }

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr int kGatherers = 96;  // threads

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
    // The shuffles prove to ptxas that the lanes agree. It would serialise wgmma and TMA otherwise.
    for (int* field : {&group.expert, &group.first, &group.count}) {
      *field = __shfl_sync(kFullMask, *field, 0);
    }
    if (group.count == 0) return;
    visit(group, feature);
  }
}

// One warp loads the weights, and the tokens too unless they must be gathered.
__device__ __forceinline__ void load_by_tma(const Params& params) {
  const GroupedGemm& gemm = params.gemm;
  const int run = features_of_thread(gemm);
  Stage stage(params.ring);
  for_each_tile(params, [&](const ExpertGroup& group, int feature) {
    const bool has_second = feature + 32 * run < gemm.n;
    const int first_warp =
        (group.expert * static_cast<int>(gemm.weight_rows()) + feature) / (8 * run);
    const int boxes = gemm.sources ? 0 : (group.count + kBoxRows - 1) / kBoxRows;
    const int bytes = (has_second ? 4 : 2) * kTileBytes + boxes * kBoxRows * 128;
#pragma unroll 1
    for (int k = 0; k < params.steps * kTileSide; k += kTileSide, stage.advance()) {
      stage.wait_empty();
      if (!elect_one()) continue;
      mbarrier_arrive_expect_tx(stage.full(), bytes);
#pragma unroll
      for (int tile = 0; tile < 4; ++tile) {
        if (tile == 2 && !has_second) break;
        tma_load(stage.data() + tile * kTileBytes, params.weights[tile % 2],
                 {first_warp + tile / 2 * 4, 0, k}, stage.full());
      }
#pragma unroll 1
      for (int row = 0; row < boxes * kBoxRows; row += kBoxRows) {
        tma_load(stage.data() + kWeightBytes + 128 * row, params.inputs, {group.first + row, 0, k},
                 stage.full());
      }
    }
  });
}

// A thread copies 16 bytes of every 12th token. Rows past the group's end keep what they held,
// which reaches only sums that are not stored.
__device__ __forceinline__ void gather(const Params& params) {
  constexpr int kApart = kGatherers / 8, kCopies = kSm90GroupRows / kApart;
  const GroupedGemm& gemm = params.gemm;
  const int first = threadIdx.x % 128 / 8, vector = threadIdx.x % 8, depth = gemm.k / 8;
  const int places[2] = {swizzle_offset(first, vector), swizzle_offset(first + kApart, vector)};
  Stage stage(params.ring);
  for_each_tile(params, [&](const ExpertGroup& group, int) {
    uint32_t starts[kCopies];  // in units of 16 bytes
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      starts[i] = gemm.sources[group.first + min(kApart * i + first, group.count - 1)] *
                  static_cast<uint32_t>(gemm.inputs.stride / 8);
    }
    const int rows = group.count - first;
#pragma unroll 1
    for (int step = 0; step < params.steps; ++step, stage.advance()) {
      const int at = 8 * step + vector;
      const uint4* from = static_cast<const uint4*>(gemm.inputs.data) + at;
      const uint32_t to = shared_address(stage.data()) + kWeightBytes;
      stage.wait_empty();
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        if (i % 4 == 0 && kApart * i >= group.count) break;
        asm volatile(
            "{ .reg .pred copies, zeros; setp.gt.s32 copies, %2, %3; setp.ge.s32 zeros, %4, %5;"
            "@copies cp.async.cg.shared.global [%0], [%1], 16, zeros; }" ::"r"(
                to + places[i % 2] + i / 2 * 2 * kApart * 128),
            "l"(from + starts[i]), "r"(rows), "r"(kApart * i), "r"(at), "r"(depth)
            : "memory");
      }
      cp_async_mbarrier_arrive(stage.full());
    }
  });
  cp_async_commit();
  cp_async_wait();
}

using Sums = float[2][kSm90GroupRows / 8][4];

template <class T, int kTokens>
__device__ __forceinline__ void mainloop(Sums& sums, Stage& stage, int consumer, int steps,
                                         bool is_gathered) {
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
    if (is_gathered) fence_proxy_async();
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const uint64_t b = tile_descriptor(tokens, 32 * k);
      wgmma<T, false>(first, tile_descriptor(weights, 32 * k), b, step + k > 0);
      wgmma<T, false>(second, tile_descriptor(weights, kTileBytes + 32 * k), b, step + k > 0);
    }
    wgmma_commit();
    wgmma_wait<1>();
    if (step > 0 && threadIdx.x % 32 == 0) mbarrier_arrive(last_stage);
    last_stage = stage.empty();
  }
  wgmma_wait<0>();
  fence_registers(first);
  fence_registers(second);
  if (threadIdx.x % 32 == 0) mbarrier_arrive(last_stage);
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
      finish(outputs, {sums[0][j][odd], sums[0][j][2 + odd]},
             {sums[1][j][odd], sums[1][j][2 + odd]});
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
      mainloop<T, 32>(sums, stage, consumer, steps, gemm.sources);
    } else if (count <= 64) {
      mainloop<T, 64>(sums, stage, consumer, steps, gemm.sources);
    } else if (count <= 96) {
      mainloop<T, 96>(sums, stage, consumer, steps, gemm.sources);
    } else if (count <= 128) {
      mainloop<T, 128>(sums, stage, consumer, steps, gemm.sources);
    } else if (count <= 144) {
      mainloop<T, 144>(sums, stage, consumer, steps, gemm.sources);
    } else {
      mainloop<T, 192>(sums, stage, consumer, steps, gemm.sources);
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
  const int warp = __shfl_sync(kFullMask, threadIdx.x / 32, 0), warpgroup = warp / 4;
  if (threadIdx.x == 0) {
    for (const CUtensorMap& map : params.weights) prefetch_tensor_map(map);
    Stage stage(params.ring);
    for (int i = 0; i < params.ring.stages; ++i, stage.advance()) {
      mbarrier_init(stage.full(), 1 + (params.gemm.sources ? kGatherers : 0));
      mbarrier_init(stage.empty(), 4 * kConsumers);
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
    if (warp % 4 == 3) {
      load_by_tma(params);
    } else if (params.gemm.sources) {
      gather(params);
    }
    pdl_launch_dependents();
  }
#endif
}

// In a wgmma tile, a thread has rows r and r + 8 of its warp's 16. Here those are two neighbouring
// features. The axes are K, r, the neighbour, and the warp, which runs on through all experts.
CUtensorMap interleaving_map(const GroupedGemm& gemm, int tile) {
  const cuuint64_t k = gemm.k, run = features_of_thread(gemm), row = 2 * k;
  const cuuint64_t skipped = tile * (gemm.gated ? gemm.n : 2);
  const cuuint64_t warps =
      (gemm.experts * gemm.weight_rows() - (gemm.gated ? skipped : 0)) / (8 * run);
  return make_tensor_map(static_cast<const char*>(gemm.weights) + skipped * row,
                         CU_TENSOR_MAP_DATA_TYPE_UINT16, {k, 8, 2, warps},
                         {run * row, row, 8 * run * row}, {kTileSide, 8, 2, 4},
                         CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
}

}  // namespace

std::optional<Declined> grouped_sm90_declines(const Moe& op, const Context& context) {
  if (op.quantized || op.type == DType::kFloat32) return Declined::kType;
  if (!context.device().hopper) return Declined::kArchitecture;
  if (op.activation != (op.gated ? Activation::kSilu : Activation::kRelu2))
    return Declined::kOption;
  if (op.width % 32 || op.hidden % 32 || op.hidden == 0) return Declined::kShape;
  if (std::max(op.width, op.hidden) > 1 << 17) return Declined::kTooLarge;  // for 32-bit offsets
  if (!aligned(16, op.x, op.w_in, op.w_out)) return Declined::kAlignment;
  return std::nullopt;
}

void run_grouped_sm90(const GroupedGemm& gemm, DType type, const Context& context) {
  const Device& device = context.device();
  Params params{{interleaving_map(gemm, 0), interleaving_map(gemm, 1)}, {}, gemm};
  if (!gemm.sources) params.inputs = make_matrix_tensor_map(gemm.inputs, gemm.m, gemm.k, kBoxRows);
  params.across = FastDivmod(ceil_div(gemm.n, kConsumers * 32 * features_of_thread(gemm)));
  params.max_tiles = gemm.max_groups(kSm90GroupRows) * params.across.value();
  params.steps = ceil_div(gemm.k, kTileSide);
  params.ring = Ring::within(device.shared_memory, kStageBytes);
  with_16_bit_type(type, [&](auto element) {
    launch_pdl(moe_grouped_gemm_sm90<decltype(element)>,
               std::min(params.max_tiles, device.sm_count), 128 * (kConsumers + 1),
               params.ring.bytes(), context, params);
  });
}

}  // namespace ssmrt::cuda::moe
