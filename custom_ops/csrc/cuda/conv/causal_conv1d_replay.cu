// CausalConv1d on a ring. A thread takes one channel of a sequence, or four, through all of its
// tokens. The launch's latency bounds both kernels.
#include "cuda/arch/pdl.cuh"
#include "cuda/conv/causal_steps.cuh"
#include "cuda/scan/replay/kernels.h"

namespace ssmrt::cuda {
namespace {

constexpr int kThreads = 128, kLaneChannels = 4;

// `across` blocks cover the channels.
template <class T>
__global__ void __launch_bounds__(kThreads)
    conv_replay(const __grid_constant__ Replay<CausalConv1d> problem, unsigned across) {
  const CausalConv1d& op = problem.op;
  const int channel = (blockIdx.x % across * kThreads + threadIdx.x) * kLaneChannels;
  pdl_launch_dependents();
  const RingCursor cursor = problem.ring.cursors[blockIdx.x / across];
  if (channel >= op.channels || cursor.is_idle()) return pdl_wait();
  CausalSteps<T, kLaneChannels> steps(op, problem.ring);
  steps.load(cursor, channel);
  pdl_wait();
  if (cursor.checkpoint == 0) steps.store_state();
  Vector<T, kLaneChannels> inputs[kRingTokens];
#pragma unroll
  for (int t = 0; t < kRingTokens; ++t) {
    if (t >= cursor.length) break;
    inputs[t] = Vector<T, kLaneChannels>::load(op.x.row<T>(cursor.token + t) + channel);
  }
#pragma unroll
  for (int t = 0; t < kRingTokens; ++t) {
    if (t >= cursor.length) break;
    float x[kLaneChannels];
    inputs[t].upcast(x);
    steps.step(t, x);
  }
}

// Any width and alignment.
__global__ void __launch_bounds__(kThreads)
    conv_replay_generic(const __grid_constant__ Replay<CausalConv1d> problem, unsigned across) {
  const CausalConv1d& op = problem.op;
  const Ring& ring = problem.ring;
  const int channel = blockIdx.x % across * kThreads + threadIdx.x, kept = op.width - 1;
  const RingCursor cursor = ring.cursors[blockIdx.x / across];
  if (channel >= op.channels) return;
  const auto input = [&](int t) {
    if (t >= 0) return read(op.type, op.x, cursor.token + t, channel);
    const float* row = earlier_inputs(op, ring, cursor, -t);
    return row ? row[channel] : 0.0f;
  };
#pragma unroll 1
  for (int t = 0; t < cursor.length; ++t) {
    float y = op.bias ? op.bias[channel] : 0;
#pragma unroll 1
    for (int tap = 0; tap <= kept; ++tap) {
      y = fmaf(op.weight[channel * op.width + tap], input(t - kept + tap), y);
    }
    write(op.type, op.y, (cursor.token + t) * op.channels + channel, op.silu ? silu(y) : y);
    if (cursor.keeps(t)) ring.entry(cursor, ring.values, 0, cursor.held + t)[channel] = input(t);
  }
#pragma unroll 1
  for (int i = 0; cursor.checkpoint != RingCursor::kDeferred && i < kept; ++i) {
    cursor.after(op.state)[i * op.channels + channel] = input(cursor.checkpoint - kept + i);
  }
}

std::optional<Declined> window_declines(const Replay<CausalConv1d>& problem, const Context&) {
  const CausalConv1d& op = problem.op;
  if (op.width > kMostStepTaps) return Declined::kTooLarge;
  if (op.channels % kLaneChannels) return Declined::kShape;
  const size_t vector = kLaneChannels * size_of(op.type);
  if (!rows_aligned(vector, op.type, op.x) || !aligned(vector, op.y) ||
      !aligned(16, op.weight, op.state.in, op.state.out)) {
    return Declined::kAlignment;
  }
  return std::nullopt;
}

void run_window(const Replay<CausalConv1d>& problem, const Context& context) {
  const unsigned across = ceil_div(problem.op.channels, kThreads * kLaneChannels);
  with_type(problem.op.type, [&](auto type) {
    launch_pdl(conv_replay<decltype(type)>, int64_t{across} * problem.ring.count, kThreads, 0,
               context, problem, across);
  });
}

void run_general(const Replay<CausalConv1d>& problem, const Context& context) {
  const unsigned across = ceil_div(problem.op.channels, kThreads);
  launch(conv_replay_generic, int64_t{across} * problem.ring.count, kThreads, 0, context, problem,
         across);
}

constexpr Candidate<Replay<CausalConv1d>, Context> kCandidates[] = {
    {"replay", run_window, window_declines},
    {"replay_general", run_general},
};

}  // namespace

void run(const Replay<CausalConv1d>& problem, const Context& context) {
  run_best(kCandidates, problem, context);
}

}  // namespace ssmrt::cuda
