// CausalConv1d. Only the first width - 1 tokens of a sequence, its opening, read the state. One
// thread for each sequence and channel computes those and then replaces the state, so an update in
// place is safe. All later tokens need only x, so they are tiled without regard to sequences.
// Memory bandwidth bounds both kernels.
#include <algorithm>

#include "cuda/arch/math.cuh"
#include "cuda/arch/pdl.cuh"
#include "cuda/kernels.h"

namespace ssmrt::cuda {
namespace {

constexpr int kThreads = 128;

// The sequence that holds `token`.
__device__ __forceinline__ int64_t sequence_of(const Sequences& sequences, int64_t token) {
  if (!sequences.offsets) return token / sequences.max_length;
  int low = 0, high = sequences.count;
  while (high - low > 1) {
    const int middle = low + (high - low) / 2;
    (sequences.offsets[middle] <= token ? low : high) = middle;
  }
  return low;
}

// Any width, type and alignment: a thread for each opening and each later token of a channel.
__global__ void __launch_bounds__(kThreads)
    causal_conv1d_generic(const __grid_constant__ CausalConv1d op) {
  const Sequences& sequences = op.sequences;
  const int64_t kept = op.width - 1, jobs = (sequences.count + sequences.tokens) * op.channels;
  for (int64_t job = blockIdx.x * int64_t{kThreads} + threadIdx.x; job < jobs;
       job += gridDim.x * int64_t{kThreads}) {
    const int64_t row = job / op.channels, channel = job - row * op.channels;
    const bool opening = row < sequences.count;
    const int64_t sequence = opening ? row : sequence_of(sequences, row - sequences.count);
    const int64_t begin = sequences.begin(sequence), length = sequences.length(sequence);
    const int64_t from = opening ? 0 : row - sequences.count - begin;
    if (!opening && (from < kept || from >= length)) continue;
    const float* before = op.state.before(sequences, sequence);
    const auto input = [&](int64_t t) {
      if (t >= 0) return read(op.type, op.x, begin + t, channel);
      return before ? before[(kept + t) * op.channels + channel] : 0.0f;
    };
#pragma unroll 1
    for (int64_t t = from; t < (opening ? min(kept, length) : from + 1); ++t) {
      float y = op.bias ? op.bias[channel] : 0;
#pragma unroll 1
      for (int64_t tap = 0; tap < op.width; ++tap) {
        y = fmaf(op.weight[channel * op.width + tap], input(t - kept + tap), y);
      }
      write(op.type, op.y, (begin + t) * op.channels + channel, op.silu ? silu(y) : y);
    }
#pragma unroll 1
    for (int64_t i = 0; opening && i < kept; ++i) {
      op.state.after(sequences, sequence)[i * op.channels + channel] = input(length - kept + i);
    }
  }
}

// The window kernel takes up to four taps, padded with zeros in front. A thread owns four channels
// of an opening or of a run of 16 tokens, and slides a window of inputs along them in registers.
constexpr int kTaps = 4, kKept = kTaps - 1, kLaneChannels = 4, kRun = 16;

// store_floats() as one instruction. The compiler would split a plain store here into words.
template <class T>
__device__ __forceinline__ void store_whole(T* to, const float (&values)[kLaneChannels]) {
  using Words = std::conditional_t<sizeof(T) == 2, uint2, uint4>;
  const auto vector = Vector<T, kLaneChannels>::downcast(values);
  __stwb(reinterpret_cast<Words*>(to), reinterpret_cast<const Words&>(vector));
}

template <class T>
class Window {
 public:
  using Inputs = Vector<T, kLaneChannels>;

  __device__ __forceinline__ Window(const CausalConv1d& op, int64_t channel)
      : op_(op), channel_(channel) {
    const int width = op.width;
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) {
      const float* taps = op.weight + (channel + c) * width;
      if (width == kTaps) {
        load_floats(taps, weights_[c]);
      } else {
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap) {
          weights_[c][tap] = tap >= kTaps - width ? taps[tap - (kTaps - width)] : 0;
        }
      }
    }
    if (op.bias) load_floats(op.bias + channel, bias_);
  }

  __device__ __forceinline__ void open(int64_t sequence) {
    const int64_t begin = op_.sequences.begin(sequence), length = op_.sequences.length(sequence);
    const float* before = op_.state.before(op_.sequences, sequence);
    float* after = op_.state.after(op_.sequences, sequence);
    const int absent = kTaps - op_.width;
    Inputs first[kKept] = {};
#pragma unroll
    for (int i = 0; i < kKept; ++i) {
      if (before && i >= absent) {
        load_floats(before + (i - absent) * op_.channels + channel_, seen_[i + 1]);
      }
    }
    pdl_wait();
#pragma unroll
    for (int i = 0; i < kKept; ++i) {
      if (i < length) first[i] = input(begin + i);
    }
#pragma unroll
    for (int i = 0; i < kKept; ++i) {
      if (i >= length) break;
      slide(first[i]);
      emit(begin + i);
    }
#pragma unroll
    for (int i = 0; i < kKept; ++i) {
      if (length > kKept) input(begin + length - kKept + i).upcast(seen_[i + 1]);
      if (i >= absent) store_whole(after + (i - absent) * op_.channels + channel_, seen_[i + 1]);
    }
  }

  // The kRun tokens from `first`, less those in openings.
  __device__ __forceinline__ void run(int64_t first) {
    const Sequences& sequences = op_.sequences;
    const int tokens = min(sequences.begin(sequences.count) - first, int64_t{kRun});
    if (tokens <= 0) return;  // they are padding
    Inputs inputs[kKept + kRun] = {};
    const T* x = op_.x.row<T>(first - kKept) + channel_;
#pragma unroll
    for (int i = 0; i < kKept + kRun; ++i, x += op_.x.stride) {
      if (i < kKept ? first > 0 : i - kKept < tokens) inputs[i] = Inputs::load(x);
    }
    unsigned skipped = ~0u << tokens << kKept;  // a bit for each of `inputs`
    for (int64_t b = sequence_of(sequences, first); sequences.begin(b) < first + tokens; ++b) {
      const int64_t start = sequences.begin(b) - first + kKept;
      if (start > 0) skipped |= ((1u << kKept) - 1) << start;
    }
#pragma unroll
    for (int i = 0; i < kKept + kRun; ++i) {
      slide(inputs[i]);
      if (i >= kKept && !(skipped >> i & 1)) emit(first + i - kKept);
    }
  }

 private:
  __device__ __forceinline__ Inputs input(int64_t token) const {
    return Inputs::load(op_.x.row<T>(token) + channel_);
  }

  __device__ __forceinline__ void slide(const Inputs& newest) {
#pragma unroll
    for (int i = 0; i < kKept * kLaneChannels; ++i) {
      seen_[i / kLaneChannels][i % kLaneChannels] = seen_[i / kLaneChannels + 1][i % kLaneChannels];
    }
    newest.upcast(seen_[kKept]);
  }

  __device__ __forceinline__ void emit(int64_t token) const {
    float y[kLaneChannels];
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) {
      y[c] = bias_[c];
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) y[c] = fmaf(weights_[c][tap], seen_[tap][c], y[c]);
      if (op_.silu) y[c] = silu(y[c]);
    }
    store_whole(static_cast<T*>(op_.y) + token * op_.channels + channel_, y);
  }

  const CausalConv1d& op_;
  int64_t channel_;
  float weights_[kLaneChannels][kTaps], bias_[kLaneChannels] = {};
  float seen_[kTaps][kLaneChannels] = {};  // oldest first
};

struct WindowPlan {
  unsigned across;  // warps across the channels
  unsigned rows;    // of such warps: the openings, then the runs
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    causal_conv1d_window(const __grid_constant__ CausalConv1d op, WindowPlan plan) {
  const unsigned warp = blockIdx.x * (kThreads / 32) + threadIdx.x / 32, row = warp / plan.across;
  const int64_t channel = (warp % plan.across * int64_t{32} + threadIdx.x % 32) * kLaneChannels;
  pdl_launch_dependents();
  if (row >= plan.rows || channel >= op.channels) return;
  Window<T> window(op, channel);
  if (row < op.sequences.count) {
    window.open(row);
  } else {
    pdl_wait();
    window.run((row - op.sequences.count) * kRun);
  }
}

int64_t warps_across(const CausalConv1d& op) { return ceil_div(op.channels, 32 * kLaneChannels); }

int64_t rows_of_warps(const Sequences& sequences) {
  return sequences.count + (sequences.max_length > kKept ? ceil_div(sequences.tokens, kRun) : 0);
}

std::optional<Declined> window_declines(const CausalConv1d& op, const Context&) {
  if (op.width > kTaps || warps_across(op) * rows_of_warps(op.sequences) > INT32_MAX) {
    return Declined::kTooLarge;
  }
  if (op.channels % kLaneChannels) return Declined::kShape;
  const size_t vector = kLaneChannels * size_of(op.type);
  if (!rows_aligned(vector, op.type, op.x) || !aligned(vector, op.y) ||
      !aligned(16, op.weight, op.bias, op.state.in, op.state.out)) {
    return Declined::kAlignment;
  }
  return std::nullopt;
}

void run_window(const CausalConv1d& op, const Context& context) {
  const unsigned across = warps_across(op), rows = rows_of_warps(op.sequences);
  with_type(op.type, [&](auto type) {
    launch_pdl(causal_conv1d_window<decltype(type)>, ceil_div(across * rows, kThreads / 32),
               kThreads, 0, context, op, WindowPlan{across, rows});
  });
}

void run_general(const CausalConv1d& op, const Context& context) {
  const int64_t jobs = (op.sequences.count + op.sequences.tokens) * op.channels;
  launch(causal_conv1d_generic, std::min<int64_t>(ceil_div(jobs, kThreads), INT32_MAX), kThreads, 0,
         context, op);
}

constexpr Candidate<CausalConv1d, Context> kCandidates[] = {
    {"window", run_window, window_declines},
    {"general", run_general},
};

}  // namespace

void run(const CausalConv1d& op, const Context& context) { run_best(kCandidates, op, context); }

}  // namespace ssmrt::cuda
