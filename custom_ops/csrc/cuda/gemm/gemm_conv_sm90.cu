// A plain linear layer on one sequence's tokens, with the convolution of some of its features, for
// Hopper. Those features never reach memory before they are convolved. Tensor cores bound it.
//
// A block's pass is 128 features, as the rows of two warpgroups' products, by a run of tokens. The
// run is preceded by a halo, the eight tokens before it, so no block waits for another's sums. The
// first run's halo is the sequence's last tokens instead: one thread can then both read the carried
// state and replace it. One more warp fills a ring of stages. A cluster is two blocks with the same
// tokens, and each fetches half of those for both.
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
constexpr int kMostInputs = 1024;  // at 2560, a library's product and a convolution are as fast
constexpr int kSpan = 48, kMostSpans = 5;  // wgmma's N is a number of spans
constexpr int kSpanBytes = kSpan * 128, kTransposingBytes = 4 * kSpanBytes;

struct Job {
  CUtensorMap weights, halo, x;  // `halo` and then `x` are boxes of half a pass's columns
  Gemm gemm;
  CausalConv1d convolution;
  int first_channel;  // the feature at which the convolution starts
  FastDivmod runs;
  int passes, steps;  // of all the clusters, and of 64 inputs in each
  Ring ring;          // a stage has the weights, and then the tokens
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

struct Pass {
  int feature, token;  // its first, of which the token is the halo's
};

template <int kColumns, class Visit>
__device__ __forceinline__ void each_pass(const Job& job, Visit visit) {
#pragma unroll 1
  for (int number = blockIdx.x / 2; number < job.passes; number += gridDim.x / 2) {
    int pair = number;
    const int run = job.runs.divmod(pair);
    visit(Pass{(2 * pair + static_cast<int>(blockIdx.x % 2)) * kFeatures,
               run * (kColumns - kHalo) - kHalo});
  }
}

// By one thread.
template <int kColumns>
__device__ __forceinline__ void fill(const Job& job) {
  const int half = blockIdx.x % 2 * kColumns / 2;
  int primed = min(job.ring.stages, job.steps);
  Stage stage(job.ring);
  each_pass<kColumns>(job, [&](const Pass& pass) {
    const auto fetch_weights = [&](const Stage& into, int step) {
      mbarrier_arrive_expect_tx(into.filled(), job.ring.stage_bytes);
      tma_load(into.data(), job.weights, {pass.feature, 0, step * kTileSide}, into.filled());
    };
    if (primed > 0) {
      Stage ahead = stage;
      for (int step = 0; step < primed; ++step, ahead.advance()) fetch_weights(ahead, step);
      pdl_wait();
    }
    const int token = pass.token + half, halo = token < 0 ? token + job.gemm.m : token;
#pragma unroll 1
    for (int step = 0; step < job.steps; ++step, stage.advance()) {
      if (step >= primed) {
        stage.wait_until_emptied();
        fetch_weights(stage, step);
      }
      char* to = stage.data() + (kFeatures + half) * 128;
      tma_load_multicast(to, job.halo, {halo, 0, step * kTileSide}, stage.filled());
      tma_load_multicast(to + kHalo * 128, job.x, {token + kHalo, 0, step * kTileSide},
                         stage.filled());
    }
    primed = 0;
  });
}

// The convolution and SiLU of a thread's two rows of sums.
template <class T>
class Convolver {
 public:
  // Loads what it needs, long before the sums are ready. `channel` is that of the first row.
  __device__ __forceinline__ void load(const CausalConv1d& op, int channel, bool opens) {
    const float* before = opens ? op.state.before(op.sequences, 0) : nullptr;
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
  __device__ __forceinline__ void open(const CausalConv1d& op, int channel,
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
class Warpgroup {
 public:
  __device__ __forceinline__ Warpgroup(const Job& job, int number)
      : job_(job), stage_(job.ring), number_(number) {}

  __device__ __forceinline__ void run(const Pass& pass) {
    const CausalConv1d& op = job_.convolution;
    const int feature = pass.feature + number_ * kTileSide, channel = feature - job_.first_channel;
    const int own_channel = channel + threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
    const bool convolves = channel >= 0 && channel < op.channels, opens = pass.token < 0;
    Convolver<T> convolver;
    if (convolves) convolver.load(op, own_channel, opens);
    pdl_wait();
    float sums[kColumns / 8][4] = {};
    multiply(sums);
    if (convolves) {
      if (opens) convolver.open(op, own_channel, sums[0]);
      store(pass, {op.y, op.type, op.channels}, channel, op.channels,
            [&](int j, int half) { return j ? convolver.pair(half, sums[j - 1], sums[j]) : 0; });
    } else if (feature < job_.gemm.n) {
      store(pass, job_.gemm.y, feature, job_.gemm.n,
            [&](int j, int half) { return pack<T>(sums[j][2 * half], sums[j][2 * half + 1]); });
    }
  }

 private:
  __device__ __forceinline__ void multiply(float (&sums)[kColumns / 8][4]) {
    uint32_t last_stage = 0;
    const auto release = [&] {
      if (threadIdx.x % 32 < 2) mbarrier_arrive_remote_relaxed(threadIdx.x % 32, last_stage);
    };
    fence_registers(sums);
#pragma unroll 1
    for (int step = 0; step < job_.steps; ++step, stage_.advance()) {
      stage_.wait_until_filled();
      wgmma_tile<T>(sums, stage_.data() + number_ * kTileBytes, stage_.data() + 2 * kTileBytes);
      wgmma_wait<1>();
      if (step > 0) release();
      last_stage = stage_.emptied();
    }
    wgmma_wait<0>();
    fence_registers(sums);
    release();
  }

  // pair(j, half) is the output that stands where sums[j] has its row `half`. A span at a time is
  // transposed through shared memory, and leaves as whole rows.
  template <class Pair>
  __device__ __forceinline__ void store(const Pass& pass, const Operand& y, int first, int width,
                                        Pair pair) {
    const int thread = threadIdx.x % 128, column = first + thread % 8 * 8;
    const int tokens = column < width ? job_.gemm.m - pass.token : 0;
    T* to = element<T>(y, pass.token + thread / 8, column);
#pragma unroll
    for (int span = 0; span < kColumns / kSpan; ++span, turn_ ^= 1) {
      char* tile = shared_memory() + job_.ring.bytes() + (2 * number_ + turn_) * kSpanBytes;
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
        const uint4 piece = *reinterpret_cast<const uint4*>(tile + swizzle_offset(row, thread % 8));
        if (token >= kHalo && token < tokens) *reinterpret_cast<uint4*>(to) = piece;
      }
    }
  }

  const Job& job_;
  Stage stage_;
  int number_, turn_ = 0;
};

#endif

template <class T, int kColumns>
__global__ void __launch_bounds__(32 * (kWarps + 1), 1)
    project_prompt(const __grid_constant__ Job job) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const int warp = __shfl_sync(kFullMask, threadIdx.x / 32, 0);
  if (warp == kWarps && elect_one()) {
    prefetch_tensor_map(job.weights);
    prefetch_tensor_map(job.halo);
    prefetch_tensor_map(job.x);
    Stage::init_barriers(job.ring, 2 * kWarps);
  }
  __syncthreads();
  cluster_sync<false>();
  if (warp < kWarps) {
    Warpgroup<T, kColumns> warpgroup(job, warp / 4);
    each_pass<kColumns>(job, [&](const Pass& pass) { warpgroup.run(pass); });
  } else if (elect_one()) {
    fill<kColumns>(job);
    pdl_launch_dependents();
  }
  __syncwarp();
  cluster_sync<false>();  // the other block may still signal this one
#endif
}

struct Division {
  int columns;
  int64_t runs, passes, rounds;
};

// Shared memory's traffic takes 256 + 3 n cycles for a step of n columns, and a pass's end about 16
// n.
Division divide(const Gemm& gemm, const Device& device) {
  const auto cycles = [&](const Division& each) {
    return each.rounds *
           (ceil_div(gemm.k, kTileSide) * (256 + 3 * each.columns) + 16 * each.columns);
  };
  Division best{};
  for (int columns = kSpan; columns <= kMostSpans * kSpan; columns += kSpan) {
    Division next{columns, ceil_div(gemm.m, columns - kHalo)};
    next.passes = next.runs * ceil_div(gemm.n, 2 * kFeatures);
    next.rounds = ceil_div(next.passes, device.sm_count / 2);
    if (!best.columns || cycles(next) < cycles(best)) best = next;
  }
  return best;
}

template <class T>
constexpr void (*kKernels[])(Job) = {project_prompt<T, kSpan>, project_prompt<T, 2 * kSpan>,
                                     project_prompt<T, 3 * kSpan>, project_prompt<T, 4 * kSpan>,
                                     project_prompt<T, 5 * kSpan>};

}  // namespace

bool run_on_prompt(const Gemm& gemm, const CausalConv1d& op, const Context& context) {
  const Device& device = context.device();
  const int64_t first_channel = op.x.row<uint16_t>(0) - static_cast<const uint16_t*>(gemm.y.data);
  if (!can_copy_boxes(gemm, device) || !gemm.is_plain() || gemm.projection.bias ||
      gemm.k > kMostInputs || gemm.m < kHalo || gemm.n % 8 || !rows_start_at(8, gemm.y) ||
      op.type != gemm.x.type || op.sequences.count != 1 || op.width > kTaps || !op.silu ||
      first_channel % kTileSide || op.channels % kTileSide || !aligned(16, op.y)) {
    return false;
  }
  const Division division = divide(gemm, device);
  if (division.passes > INT32_MAX / 2) return false;
  const Rows x{gemm.x.data, gemm.x.stride}, weights{gemm.projection.weight, gemm.k};
  Job job{make_matrix_tensor_map(weights, gemm.n, gemm.k, kFeatures),
          make_matrix_tensor_map(x, gemm.m, gemm.k, kHalo),
          make_matrix_tensor_map(x, gemm.m, gemm.k, division.columns / 2 - kHalo), gemm, op};
  job.first_channel = first_channel;
  job.runs = FastDivmod(division.runs);
  job.passes = division.passes;
  job.steps = ceil_div(gemm.k, kTileSide);
  job.ring =
      Ring::within(device.shared_memory - kTransposingBytes, (kFeatures + division.columns) * 128);
  with_16_bit_type(gemm.x.type, [&](auto type) {
    launch_pdl_clusters(kKernels<decltype(type)>[division.columns / kSpan - 1],
                        2 * ceil_div(division.passes, division.rounds), 2, 32 * (kWarps + 1),
                        job.ring.bytes() + kTransposingBytes, context, job);
  });
  return true;
}

}  // namespace ssmrt::cuda
