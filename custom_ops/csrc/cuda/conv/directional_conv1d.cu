// DirectionalConv1d. A thread owns a few channels of one direction over a run of positions, and
// slides a window of inputs along them in registers. Memory bandwidth bounds both kernels.
#include <algorithm>

#include "cuda/arch/fast_divmod.cuh"
#include "cuda/arch/pdl.cuh"
#include "cuda/kernels.h"
#include "cuda/scan/selective/arithmetic.cuh"

namespace ssmrt::cuda {
namespace {

constexpr int kThreads = 128;

// Any width, type and alignment: a thread for each output.
__global__ void __launch_bounds__(kThreads)
    directional_conv1d_generic(const __grid_constant__ DirectionalConv1d op) {
  const int64_t filters = op.count * op.channels, length = op.sequences.max_length;
  for (int64_t job = blockIdx.x * int64_t{kThreads} + threadIdx.x;
       job < op.sequences.tokens * filters; job += gridDim.x * int64_t{kThreads}) {
    const int64_t filter = job % filters, position = job / filters % length;
    const Walk walk = op.directions.walk(filter / op.channels, job / filters - position, length);
    float y = op.bias ? op.bias[filter] : 0;
#pragma unroll 1
    for (int64_t back = min(op.width - 1, position); back >= 0; --back) {
      y = fmaf(op.weight[(filter + 1) * op.width - 1 - back],
               read(op.type, op.x, walk.token(position - back), filter % op.channels), y);
    }
    write(op.type, op.y, walk.token(position) * filters + filter, op.silu ? silu(y) : y);
  }
}

// The window kernel takes up to four taps, padded with zeros in front.
constexpr int kTaps = 4, kKept = kTaps - 1, kLaneChannels = 4, kRun = 8;

struct WindowPlan {
  FastDivmod vectors, count, runs;  // a thread's coordinates, the innermost first
  FastDivmod rows, columns;         // the lengths of a walk's lines
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    directional_conv1d_window(const __grid_constant__ DirectionalConv1d op, WindowPlan plan) {
  using Inputs = Vector<T, kLaneChannels>;
  pdl_launch_dependents();
  int sequence = blockIdx.x * kThreads + threadIdx.x;
  const int channel = plan.vectors.divmod(sequence) * kLaneChannels;
  const int direction = plan.count.divmod(sequence), first = plan.runs.divmod(sequence) * kRun;
  const int filter = direction * op.channels + channel, width = op.width;
  const int length = op.sequences.max_length;

  float weights[kLaneChannels][kTaps], bias[kLaneChannels] = {};
#pragma unroll
  for (int c = 0; c < kLaneChannels; ++c) {
    const float* taps = op.weight + int64_t{filter + c} * width;
    if (width == kTaps) {
      load_floats(taps, weights[c]);
    } else {
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        weights[c][tap] = tap >= kTaps - width ? taps[tap - (kTaps - width)] : 0;
      }
    }
  }
  if (op.bias) load_floats(op.bias + filter, bias);
  const Walk walk = op.directions.walk(direction, sequence * length, length);
  const FastDivmod line =
      op.directions.order(direction) & Directions::kByColumns ? plan.rows : plan.columns;
  pdl_wait();
  if (sequence >= op.sequences.count) return;

  unsigned tokens[kKept + kRun];
  Inputs inputs[kKept + kRun] = {};
#pragma unroll
  for (int i = 0; i < kKept + kRun; ++i) {
    const unsigned at = first + i - kKept;  // past the end if it lies before the start
    tokens[i] = walk.first + at * walk.step + line.quotient(at) * walk.jump;
    if (at < length) inputs[i] = Inputs::load(op.x.row<T>(tokens[i]) + channel);
  }
#pragma unroll
  for (int t = 0; t < kRun; ++t) {
    float y[kLaneChannels], x[kLaneChannels];
#pragma unroll
    for (int i = 0; i < kTaps * kLaneChannels; ++i) {
      const int tap = i / kLaneChannels, c = i % kLaneChannels;
      inputs[t + tap].upcast(x);
      y[c] = fmaf(weights[c][tap], x[c], tap == 0 ? bias[c] : y[c]);
    }
#pragma unroll
    for (float& value : y) value = op.silu ? selective::silu_for<T>(value) : value;
    T* out = static_cast<T*>(op.y) + tokens[kKept + t] * (op.count * op.channels) + filter;
    if (first + t < length) store_floats(out, y);
  }
}

int64_t window_threads(const DirectionalConv1d& op) {
  return op.sequences.count * ceil_div(op.sequences.max_length, kRun) * op.count * op.channels /
         kLaneChannels;
}

std::optional<Declined> window_declines(const DirectionalConv1d& op, const Context&) {
  if (op.channels % kLaneChannels) return Declined::kShape;
  if (op.width > kTaps || window_threads(op) > INT32_MAX / (2 * kRun)) return Declined::kTooLarge;
  const size_t vector = kLaneChannels * size_of(op.type);
  if (!rows_aligned(vector, op.type, op.x) || !aligned(vector, op.y) ||
      !aligned(16, op.weight, op.bias)) {
    return Declined::kAlignment;
  }
  return std::nullopt;
}

void run_window(const DirectionalConv1d& op, const Context& context) {
  const WindowPlan plan = {FastDivmod(op.channels / kLaneChannels), FastDivmod(op.count),
                           FastDivmod(ceil_div(op.sequences.max_length, kRun)),
                           FastDivmod(op.directions.rows), FastDivmod(op.directions.columns)};
  with_type(op.type, [&](auto type) {
    launch_pdl(directional_conv1d_window<decltype(type)>, ceil_div(window_threads(op), kThreads),
               kThreads, 0, context, op, plan);
  });
}

void run_general(const DirectionalConv1d& op, const Context& context) {
  const int64_t blocks = ceil_div(op.sequences.tokens * op.count * op.channels, kThreads);
  launch(directional_conv1d_generic, std::min<int64_t>(blocks, INT32_MAX), kThreads, 0, context,
         op);
}

constexpr Candidate<DirectionalConv1d, Context> kCandidates[] = {
    {"window", run_window, window_declines},
    {"general", run_general},
};

}  // namespace

void run(const DirectionalConv1d& op, const Context& context) {
  run_best(kCandidates, op, context);
}

}  // namespace ssmrt::cuda
