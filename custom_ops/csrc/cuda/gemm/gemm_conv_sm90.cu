// A prefill GEMM for Hopper with the causal convolution of some of its features as its epilogue,
// for one sequence. Those features never reach memory before they are convolved. Tensor cores bound
// it.
//
// A block's work tile is 128 features, as the rows of two consumer warpgroups' wgmma, by a run of
// tokens. The run is preceded by a halo, the eight tokens before it, so no block waits for
// another's sums. The first run's halo is the sequence's last tokens instead: one thread can then
// both read the carried state and replace it. One producer warp loads the stages by TMA. A cluster
// is two blocks with the same tokens, and each multicasts half of those.
#include <algorithm>

#include "cuda/arch/fast_divmod.cuh"
#include "cuda/arch/pdl.cuh"
#include "cuda/arch/tma.cuh"
#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/kernels.h"
#include "cuda/gemm/tma_pipeline.cuh"

namespace ssmrt::cuda {
namespace {

constexpr int kHalo = 8, kTaps = 4, kFeatures = 2 * kTileSide, kWarps = 8;
constexpr int kSpan = 48, kMaxSpans = 5;  // a work tile is up to five spans of tokens
constexpr int kSpanBytes = kSpan * 128, kTransposingBytes = 4 * kSpanBytes;

struct Params {
  CUtensorMap weights, halo, x;  // `halo` and then `x` together load half a tile's tokens
  Gemm gemm;
  CausalConv1d convolution;
  int first_channel;  // the feature at which the convolution starts
  FastDivmod runs;
  int work_tiles, steps;  // of all the clusters, and of 64 of K in each
  Ring ring;              // a stage has the weights, and then the tokens
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

struct WorkTile {
  int feature, token;  // its first feature, and the first token of its halo
};

template <int kColumns, class Visit>
__device__ __forceinline__ void for_each_tile(const Params& params, Visit visit) {
#pragma unroll 1
  for (int number = blockIdx.x / 2; number < params.work_tiles; number += gridDim.x / 2) {
    int pair = number;
    const int run = params.runs.divmod(pair);
    visit(WorkTile{(2 * pair + static_cast<int>(blockIdx.x % 2)) * kFeatures,
                   run * (kColumns - kHalo) - kHalo});
  }
}

// The producer thread's main loop.
template <int kColumns>
__device__ __forceinline__ void produce(const Params& params) {
  const int half = blockIdx.x % 2 * kColumns / 2;
  int primed = min(params.ring.stages, params.steps);
  Stage stage(params.ring);
  for_each_tile<kColumns>(params, [&](const WorkTile& work) {
    const auto fetch_weights = [&](const Stage& into, int step) {
      mbarrier_arrive_expect_tx(into.full(), params.ring.stage_bytes);
      tma_load(into.data(), params.weights, {work.feature, 0, step * kTileSide}, into.full());
    };
    if (primed > 0) {
      Stage ahead = stage;
      for (int step = 0; step < primed; ++step, ahead.advance()) fetch_weights(ahead, step);
      pdl_wait();
    }
    const int token = work.token + half, halo = token < 0 ? token + params.gemm.m : token;
#pragma unroll 1
    for (int step = 0; step < params.steps; ++step, stage.advance()) {
      if (step >= primed) {
        stage.wait_empty();
        fetch_weights(stage, step);
      }
      char* to = stage.data() + (kFeatures + half) * 128;
      tma_load_multicast(to, params.halo, {halo, 0, step * kTileSide}, stage.full());
      tma_load_multicast(to + kHalo * 128, params.x, {token + kHalo, 0, step * kTileSide},
                         stage.full());
    }
    primed = 0;
  });
}

// The convolution and SiLU of a thread's two rows of sums.
template <class T>
class Convolver {
 public:
  // Loads what it needs, long before the sums are ready. `channel` is that of the first row.
  __device__ __forceinline__ void load(const CausalConv1d& op, int channel, bool is_first_run) {
    const float* before = is_first_run ? op.state.before(op.sequences, 0) : nullptr;
    const int absent = kTaps - op.width;
#pragma unroll
    for (int half = 0; half < 2; ++half, channel += 8) {
      bias_[half] = op.bias ? op.bias[channel] : 0;
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        taps_[half][tap] = tap < absent ? 0 : op.weight[channel * op.width + tap - absent];
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int row = state_row(op, i);
        carried_[2 * half + i] = before && row >= 0 ? before[row * op.channels + channel] : 0;
      }
    }
  }

  // Exchanges the first run's halo with the state.
  __device__ __forceinline__ void exchange_state(const CausalConv1d& op, int channel,
                                                 float (&halo)[4]) const {
    float* after = op.state.after(op.sequences, 0) + channel;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = state_row(op, i % 2);
      if (row >= 0) after[row * op.channels + i / 2 * 8] = to_float(from_float<T>(halo[i]));
      halo[i] = carried_[i];
    }
  }

  // For the two tokens that a lane has of eight. The three before them are in the lanes before it.
  __device__ __forceinline__ uint32_t pair(int half, const float (&earlier)[4],
                                           const float (&sums)[4]) const {
    const auto from_lane = [&](int back, int i) {
      const float now = sums[2 * half + i], then = earlier[2 * half + i];
      return __shfl_sync(kFullMask, threadIdx.x % 4 + back < 4 ? now : then, threadIdx.x - back, 4);
    };
    const float x[] = {from_lane(2, 1), from_lane(1, 0), from_lane(1, 1), sums[2 * half],
                       sums[2 * half + 1]};
    float y[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float u = 0.5f * bias_[half];
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) u = fmaf(0.5f * taps_[half][tap], x[i + tap], u);
      y[i] = fmaf(u, approx_tanh(u), u);
    }
    return pack<T>(y[0], y[1]);
  }

 private:
  // The row of the state that this lane's token `i` of the halo stands for; negative if none.
  static __device__ __forceinline__ int state_row(const CausalConv1d& op, int i) {
    return 2 * static_cast<int>(threadIdx.x % 4) + i - kHalo + static_cast<int>(op.width) - 1;
  }

  float taps_[2][kTaps], bias_[2], carried_[4];
};

template <class T, int kColumns>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const Params& params, int number)
      : params_(params), stage_(params.ring), number_(number) {}

  __device__ __forceinline__ void run(const WorkTile& work) {
    const CausalConv1d& op = params_.convolution;
    const int feature = work.feature + number_ * kTileSide,
              channel = feature - params_.first_channel;
    const int own_channel = channel + threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
    const bool convolves = channel >= 0 && channel < op.channels, is_first_run = work.token < 0;
    Convolver<T> convolver;
    if (convolves) convolver.load(op, own_channel, is_first_run);
    pdl_wait();
    float sums[kColumns / 8][4] = {};
    multicast_mainloop<T>(sums, stage_, number_, params_.steps);
    if (convolves) {
      if (is_first_run) convolver.exchange_state(op, own_channel, sums[0]);
      store(work, {op.y, op.type, op.channels}, channel, op.channels,
            [&](int j, int half) { return j ? convolver.pair(half, sums[j - 1], sums[j]) : 0; });
    } else if (feature < params_.gemm.n) {
      store(work, params_.gemm.y, feature, params_.gemm.n,
            [&](int j, int half) { return pack<T>(sums[j][2 * half], sums[j][2 * half + 1]); });
    }
  }

 private:
  // pair(j, half) is the output that stands where sums[j] has its row `half`. A span at a time is
  // transposed through shared memory, and leaves as whole rows.
  template <class Pair>
  __device__ __forceinline__ void store(const WorkTile& work, const Operand& y, int first,
                                        int width, Pair pair) {
    const int thread = threadIdx.x % 128, column = first + thread % 8 * 8;
    const int tokens = column < width ? params_.gemm.m - work.token : 0;
    T* to = element<T>(y, work.token + thread / 8, column);
#pragma unroll
    for (int span = 0; span < kColumns / kSpan; ++span, buffer_ ^= 1) {
      char* tile = shared_memory() + params_.ring.bytes() + (2 * number_ + buffer_) * kSpanBytes;
#pragma unroll
      for (int down = 0; down < 3; ++down) {
        const int j = 6 * span + 2 * down;
        const uint32_t block[] = {pair(j, 0), pair(j, 1), pair(j + 1, 0), pair(j + 1, 1)};
        TileMma<T, true>::template store<true>(tile, down, thread / 32, block);
      }
      named_barrier_sync(1 + number_, 128);
#pragma unroll
      for (int down = 0; down < 3; ++down, to += 16 * y.stride) {
        const int row = 16 * down + thread / 8, token = kSpan * span + row;
        const uint4 vector =
            *reinterpret_cast<const uint4*>(tile + swizzle_offset(row, thread % 8));
        if (token >= kHalo && token < tokens) *reinterpret_cast<uint4*>(to) = vector;
      }
    }
  }

  const Params& params_;
  Stage stage_;
  int number_, buffer_ = 0;
};

#endif

template <class T, int kColumns>
__global__ void __launch_bounds__(32 * (kWarps + 1), 1)
    gemm_conv_sm90(const __grid_constant__ Params params) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const int warp = __shfl_sync(kFullMask, threadIdx.x / 32, 0);
  if (warp == kWarps && elect_one()) {
    prefetch_tensor_map(params.weights);
    prefetch_tensor_map(params.halo);
    prefetch_tensor_map(params.x);
    Stage::init_barriers(params.ring, 2 * kWarps);
  }
  __syncthreads();
  cluster_sync<false>();
  if (warp < kWarps) {
    Consumer<T, kColumns> consumer(params, warp / 4);
    for_each_tile<kColumns>(params, [&](const WorkTile& work) { consumer.run(work); });
  } else if (elect_one()) {
    produce<kColumns>(params);
    pdl_launch_dependents();
  }
  __syncwarp();
  cluster_sync<false>();  // the other block may still signal this one
#endif
}

struct Tiling {
  int columns;
  int64_t runs, work_tiles, waves;
};

// Chooses the tile's tokens. With n of them, a K step takes about 256 + 3 n cycles of shared memory
// traffic, and the epilogue about 16 n.
Tiling choose_tiling(const Gemm& gemm, const Device& device) {
  const auto cycles = [&](const Tiling& each) {
    return each.waves *
           (ceil_div(gemm.k, kTileSide) * (256 + 3 * each.columns) + 16 * each.columns);
  };
  Tiling best{};
  for (int columns = kSpan; columns <= kMaxSpans * kSpan; columns += kSpan) {
    Tiling next{columns, ceil_div(gemm.m, columns - kHalo)};
    next.work_tiles = next.runs * ceil_div(gemm.n, 2 * kFeatures);
    next.waves = ceil_div(next.work_tiles, device.sm_count / 2);
    if (!best.columns || cycles(next) < cycles(best)) best = next;
  }
  return best;
}

template <class T>
constexpr void (*kKernels[])(Params) = {gemm_conv_sm90<T, kSpan>, gemm_conv_sm90<T, 2 * kSpan>,
                                        gemm_conv_sm90<T, 3 * kSpan>, gemm_conv_sm90<T, 4 * kSpan>,
                                        gemm_conv_sm90<T, 5 * kSpan>};

}  // namespace

std::optional<Declined> gemm_conv_sm90_declines(const Gemm& gemm, const Context& context) {
  if (gemm.quantized.data) return Declined::kType;
  if (const auto declined = tma_declines(gemm, context.device())) return declined;
  const CausalConv1d* op = gemm.convolution;
  if (!op || !op->silu || !gemm.is_plain() || gemm.projection.bias) return Declined::kOption;
  if (op->type != gemm.x.type) return Declined::kType;
  if (gemm.m < kHalo) return Declined::kTooSmall;
  if (op->sequences.count != 1 || op->width > kTaps || gemm.n % 8 ||
      gemm.first_channel() % kTileSide || op->channels % kTileSide) {
    return Declined::kShape;
  }
  if (!rows_start_at(8, gemm.y) || !aligned(16, op->y)) return Declined::kAlignment;
  if (choose_tiling(gemm, context.device()).work_tiles > INT32_MAX / 2) return Declined::kTooLarge;
  return std::nullopt;
}

Fused run_gemm_conv_sm90(const Gemm& gemm, const Context& context) {
  const Device& device = context.device();
  const Tiling tiling = choose_tiling(gemm, device);
  const Rows x{gemm.x.data, gemm.x.stride}, weights{gemm.projection.weight, gemm.k};
  Params params{make_matrix_tensor_map(weights, gemm.n, gemm.k, kFeatures),
                make_matrix_tensor_map(x, gemm.m, gemm.k, kHalo),
                make_matrix_tensor_map(x, gemm.m, gemm.k, tiling.columns / 2 - kHalo), gemm,
                *gemm.convolution};
  params.first_channel = gemm.first_channel();
  params.runs = FastDivmod(tiling.runs);
  params.work_tiles = tiling.work_tiles;
  params.steps = ceil_div(gemm.k, kTileSide);
  params.ring =
      Ring::within(device.shared_memory - kTransposingBytes, (kFeatures + tiling.columns) * 128);
  with_16_bit_type(gemm.x.type, [&](auto type) {
    launch_pdl_clusters(kKernels<decltype(type)>[tiling.columns / kSpan - 1],
                        2 * ceil_div(tiling.work_tiles, tiling.waves), 2, 32 * (kWarps + 1),
                        params.ring.bytes() + kTransposingBytes, context, params);
  });
  return {/*convolution=*/true};
}

}  // namespace ssmrt::cuda
