// A prefill GEMM for Hopper with SwiGLU as its epilogue: silu(one half of the features) times the
// other half. Neither half reaches memory. Tensor cores bound it.
//
// A block's work tile is 64 features of both halves, as the rows of two consumer warpgroups' wgmma,
// by a run of tokens. TMA interleaves the halves in groups of eight rows, which puts a feature's
// two sums in one thread. A cluster is two blocks with the same tokens, and each multicasts half of
// those.
#include <algorithm>

#include "cuda/arch/fast_divmod.cuh"
#include "cuda/arch/pdl.cuh"
#include "cuda/arch/tma.cuh"
#include "cuda/gemm/kernels.h"
#include "cuda/gemm/tma_pipeline.cuh"

namespace ssmrt::cuda {
namespace {

constexpr int kFeatures = 64, kWarps = 8;
constexpr int kRuns[] = {128, 192, 240, 256};  // the choices for a work tile's tokens
constexpr int kStagingBytes = 256 * 64;        // for one consumer's 32 features

struct Params {
  CUtensorMap weights, x;
  Operand y;
  int tokens, features;
  bool is_gate_first;
  FastDivmod runs;
  int work_tiles, steps;  // of all the clusters, and of 64 of K in each
  Ring ring;              // a stage has the weights, and then the tokens
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Calls visit(first feature, first token) for each of this block's work tiles.
template <int kRun, class Visit>
__device__ __forceinline__ void for_each_tile(const Params& params, Visit visit) {
#pragma unroll 1
  for (int number = blockIdx.x / 2; number < params.work_tiles; number += gridDim.x / 2) {
    int pair = number;
    const int run = params.runs.divmod(pair);
    visit((2 * pair + static_cast<int>(blockIdx.x % 2)) * kFeatures, run * kRun);
  }
}

template <int kRun>
__device__ __forceinline__ void produce(const Params& params) {
  const int half = blockIdx.x % 2 * kRun / 2;
  Stage stage(params.ring);
  for_each_tile<kRun>(params, [&](int feature, int token) {
#pragma unroll 1
    for (int step = 0; step < params.steps; ++step, stage.advance()) {
      stage.wait_empty();
      mbarrier_arrive_expect_tx(stage.full(), params.ring.stage_bytes);
      tma_load(stage.data(), params.weights, {feature / 8, 0, step * kTileSide}, stage.full());
      tma_load_multicast(stage.data() + (2 * kFeatures + half) * 128, params.x,
                         {token + half, 0, step * kTileSide}, stage.full());
    }
  });
}

// Gates the sums, transposes them through shared memory, and stores 64 bytes of each token.
template <class T, int kRun>
__device__ __forceinline__ void store(const Params& params, const float (&sums)[kRun / 8][4],
                                      int consumer, int feature, int token) {
  char* staging = shared_memory() + params.ring.bytes() + consumer * kStagingBytes;
  const auto vector = [&](int row, int i) { return staging + 64 * row + 16 * (i ^ (row / 2 % 4)); };
  const int thread = threadIdx.x % 128, lane = thread % 32;
  named_barrier_sync(1 + consumer, 128);
#pragma unroll
  for (int j = 0; j < kRun / 8; ++j) {
    float y[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float first = sums[j][i], second = sums[j][2 + i];
      const float half = 0.5f * (params.is_gate_first ? first : second);
      y[i] = fmaf(half, approx_tanh(half), half) * (params.is_gate_first ? second : first);
    }
    reinterpret_cast<uint32_t*>(vector(8 * j + lane / 4, thread / 32))[lane % 4] =
        movmatrix_trans(pack<T>(y[0], y[1]));
  }
  named_barrier_sync(1 + consumer, 128);
  const int column = feature + 8 * (thread % 4);
  const int rows = column < params.features ? min(kRun, params.tokens - token) : 0;
#pragma unroll 4
  for (int row = thread / 4; row < rows; row += 32) {
    Vector<T, 8>::load(vector(row, thread % 4)).store(element<T>(params.y, token + row, column));
  }
}

#endif

template <class T, int kRun>
__global__ void __launch_bounds__(32 * (kWarps + 1), 1)
    gemm_gated_sm90(const __grid_constant__ Params params) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const int warp = __shfl_sync(kFullMask, threadIdx.x / 32, 0);
  if (warp == kWarps && elect_one()) {
    prefetch_tensor_map(params.weights);
    prefetch_tensor_map(params.x);
    Stage::init_barriers(params.ring, 2 * kWarps);
  }
  __syncthreads();
  cluster_sync<false>();
  pdl_wait();
  if (warp < kWarps) {
    Stage stage(params.ring);
    for_each_tile<kRun>(params, [&](int feature, int token) {
      float sums[kRun / 8][4] = {};
      multicast_mainloop<T>(sums, stage, warp / 4, params.steps);
      store<T, kRun>(params, sums, warp / 4, feature + warp / 4 * kFeatures / 2, token);
    });
  } else if (elect_one()) {
    produce<kRun>(params);
    pdl_launch_dependents();
  }
  __syncwarp();
  cluster_sync<false>();  // the other block may still signal this one
#endif
}

struct Tiling {
  int choice;  // in kRuns
  int64_t runs, work_tiles, waves;
};

// With n tokens in a tile, a K step takes about 256 + 3 n cycles, and the epilogue about 8 n.
Tiling choose_tiling(const Gemm& gemm, const Device& device) {
  const auto cycles = [&](const Tiling& each) {
    const int run = kRuns[each.choice];
    return each.waves * (ceil_div(gemm.k, kTileSide) * (256 + 3 * run) + 8 * run);
  };
  Tiling best{};
  for (int choice = 0; choice < static_cast<int>(std::size(kRuns)); ++choice) {
    Tiling next{choice, ceil_div(gemm.m, kRuns[choice])};
    next.work_tiles = next.runs * ceil_div(gemm.gating->width, 2 * kFeatures);
    next.waves = ceil_div(next.work_tiles, device.sm_count / 2);
    if (choice == 0 || cycles(next) < cycles(best)) best = next;
  }
  return best;
}

template <class T>
constexpr void (*kKernels[])(Params) = {gemm_gated_sm90<T, kRuns[0]>, gemm_gated_sm90<T, kRuns[1]>,
                                        gemm_gated_sm90<T, kRuns[2]>, gemm_gated_sm90<T, kRuns[3]>};

// The axes are K, a row in its group of eight, the half, and the group.
CUtensorMap interleaving_map(const Gemm& gemm) {
  const cuuint64_t k = gemm.k, features = gemm.gating->width;
  return make_tensor_map(gemm.projection.weight, CU_TENSOR_MAP_DATA_TYPE_UINT16,
                         {k, 8, 2, features / 8}, {2 * k, 2 * k * features, 16 * k},
                         {kTileSide, 8, 2, kFeatures / 8}, CU_TENSOR_MAP_SWIZZLE_128B,
                         CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
}

}  // namespace

std::optional<Declined> gemm_gated_sm90_declines(const Gemm& gemm, const Context& context) {
  if (gemm.quantized.data) return Declined::kType;
  if (const auto declined = tma_declines(gemm, context.device())) return declined;
  const Pointwise* gating = gemm.gating;
  if (!gating || !gemm.is_plain() || gemm.projection.bias) return Declined::kOption;
  const Epilogue& how = gating->epilogue;
  if (how.function != Function::kSilu || how.scale != 1 || how.combine != Combine::kMultiply) {
    return Declined::kOption;
  }
  if (gating->y.type != gemm.x.type) return Declined::kType;
  if (gating->width % 8) return Declined::kShape;
  if (!rows_start_at(8, gating->y)) return Declined::kAlignment;
  if (choose_tiling(gemm, context.device()).work_tiles > INT32_MAX / 2) return Declined::kTooLarge;
  return std::nullopt;
}

Fused run_gemm_gated_sm90(const Gemm& gemm, const Context& context) {
  const Device& device = context.device();
  const Tiling tiling = choose_tiling(gemm, device);
  const int run = kRuns[tiling.choice];
  Params params{interleaving_map(gemm),
                make_matrix_tensor_map({gemm.x.data, gemm.x.stride}, gemm.m, gemm.k, run / 2),
                gemm.gating->y};
  params.tokens = gemm.m;
  params.features = gemm.gating->width;
  params.is_gate_first = gemm.gating->x.data == gemm.y.data;
  params.runs = FastDivmod(tiling.runs);
  params.work_tiles = tiling.work_tiles;
  params.steps = ceil_div(gemm.k, kTileSide);
  params.ring = Ring::within(device.shared_memory - 2 * kStagingBytes, (2 * kFeatures + run) * 128);
  with_16_bit_type(gemm.x.type, [&](auto type) {
    launch_pdl_clusters(kKernels<decltype(type)>[tiling.choice],
                        2 * ceil_div(tiling.work_tiles, tiling.waves), 2, 32 * (kWarps + 1),
                        params.ring.bytes() + 2 * kStagingBytes, context, params);
  });
  Fused fused;
  fused.gating = true;
  return fused;
}

}  // namespace ssmrt::cuda
