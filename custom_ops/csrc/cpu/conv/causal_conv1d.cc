// A task owns a run of one sequence's tokens and a block of channels, with vectors along the
// channels. It reads each input row from memory once, which bounds the kernel.
#include <vector>

#include "cpu/simd/convert.h"
#include "cpu/simd/math.h"
#include "cpu/simd/transpose.h"
#include "cpu/tasks.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

struct ConvBlock {
  int64_t sequence;
  Range tokens;  // within the sequence
  Range channels;
};

// Transposes the weights: taps[k][c] = weight[c][k]. In decoding this costs as much as the
// convolution itself, so the usual width has its own loop.
void gather_taps(const float* weight, int64_t channels, int64_t width, const Tile& taps) {
  int64_t c = 0;
  for (; width == 4 && c + kLanes <= channels; c += kLanes) {
    Vec tap[4];
    hn::LoadInterleaved4(kTag, weight + c * 4, tap[0], tap[1], tap[2], tap[3]);
    SSMRT_UNROLL
    for (int k = 0; k < 4; ++k) store(tap[k], taps[k] + c);
  }
  transpose_padded(weight + c * width, width, channels - c, width, taps[0] + c, taps.pitch());
}

// kWidth is 0 when the width is known only at run time.
template <int kWidth>
void convolve_token(const float* const* window, const Tile& taps, int64_t width, const float* bias,
                    bool with_silu, int64_t count, float* out) {
  const float* const weights = taps[0];
  const int64_t pitch = taps.pitch();
  for_each_bundle(count, [&](auto vectors, int64_t c, int64_t lanes) SSMRT_INLINE_LAMBDA {
    constexpr int kCount = vectors;
    auto sum = load_or<kCount>(bias, c, lanes, 0.0f);
    for (int64_t k = 0; k < (kWidth > 0 ? kWidth : width); ++k) {
      const auto input = load<kCount>(window[k] + c, lanes);
      sum = SSMRT_EACH(hn::MulAdd(load(weights + k * pitch + c + i * kLanes), input[i], sum[i]));
    }
    if (with_silu) sum = silu(sum);
    store(sum, out + c, lanes);
  });
}

void convolve_block(const CausalConv1d& op, const ConvBlock& block) {
  const Input x(op.type, op.x);
  const Output y(op.type, op.y, op.channels);
  const int64_t start = op.sequences.begin(block.sequence), tail = op.width - 1;
  const int64_t first = block.channels.begin, count = block.channels.size();
  const float* before = tail > 0 ? op.state.before(op.sequences, block.sequence) : nullptr;
  const Tile taps(op.width, count), ring(op.width + 1, count);
  gather_taps(op.weight + first * op.width, count, op.width, taps);

  // The input at position t of the sequence; negative positions lie in the state.
  const auto input = [&](int64_t t) HWY_ATTR -> const float* {
    float* scratch = ring[(t + tail) % op.width];
    if (t >= 0) return x.view(start + t, first, count, scratch);
    if (before) return before + (t + tail) * op.channels + first;
    fill(scratch, count, 0.0f);
    return scratch;
  };

  std::vector<const float*> window(op.width);
  for (int64_t k = 0; k < tail; ++k) window[k + 1] = input(block.tokens.begin - tail + k);
  for (int64_t t = block.tokens.begin; t < block.tokens.end; ++t) {
    std::copy(window.begin() + 1, window.end(), window.begin());
    window[tail] = input(t);
    float* out = y.place(start + t, first, ring[op.width]);
    (op.width == 4 ? convolve_token<4> : convolve_token<0>)(window.data(), taps, op.width,
                                                            advanced(op.bias, first), op.silu,
                                                            count, out);
    y.commit(start + t, first, count, out);
  }

  // Only a sequence's first block reads the old state, so it alone may overwrite it.
  if (block.tokens.begin > 0) return;
  const int64_t length = op.sequences.length(block.sequence);
  for (int64_t k = 0; k < tail; ++k) {
    carry_over(input(length - tail + k), count,
               op.state.after(op.sequences, block.sequence) + k * op.channels + first);
  }
}

// An entry has the input as its value.
void replay_block(const CausalConv1d& op, const Ring& ring, const RingCursor& cursor,
                  Range channels) {
  const Input x(op.type, op.x);
  const Output y(op.type, op.y, op.channels);
  const int64_t tail = op.width - 1, first = channels.begin, count = channels.size();
  const Tile taps(op.width, count), scratch(cursor.length + 2, count);
  float *const silence = scratch[cursor.length], *const result = scratch[cursor.length + 1];
  gather_taps(op.weight + first * op.width, count, op.width, taps);
  fill(silence, count, 0.0f);

  // The state's rows, the ring's entries and the new tokens.
  std::vector<const float*> inputs;
  inputs.reserve(tail + kRingEntries);
  const float* before = cursor.before(op.state);
  for (int64_t k = 0; k < tail; ++k) inputs.push_back(before ? before + k * op.channels + first : silence);
  for (int i = 0; i < cursor.held; ++i) inputs.push_back(ring.entry(cursor, ring.values, 0, i) + first);
  for (int t = 0, i = cursor.held; t < cursor.length; ++t, ++i) {
    inputs.push_back(x.view(cursor.token + t, first, count, scratch[t]));
    if (cursor.keeps(t)) std::copy_n(inputs.back(), count, ring.entry(cursor, ring.values, 0, i) + first);
    float* out = y.place(cursor.token + t, first, result);
    (op.width == 4 ? convolve_token<4> : convolve_token<0>)(&inputs[i], taps, op.width,
                                                            advanced(op.bias, first), op.silu,
                                                            count, out);
    y.commit(cursor.token + t, first, count, out);
  }
  for (int64_t k = 0; cursor.checkpoint != RingCursor::kDeferred && k < tail; ++k) {
    carry_over(inputs[cursor.held + cursor.checkpoint + k], count,
               cursor.after(op.state) + k * op.channels + first);
  }
}

// A block's taps and window stay in the L1 cache.
int64_t most_conv_vectors(const CausalConv1d& op) { return (1 << 12) / op.width / kLanes; }

void run_conv_replay(const Replay<CausalConv1d>& problem, const Context& context) {
  const auto& [op, ring] = problem;
  const int64_t threads =
      useful_threads(context, (12.0 + op.width) * problem.sequences().tokens * op.channels);
  const Split vectors =
      split_evenly(ceil_div(op.channels, kLanes), most_conv_vectors(op), ring.count, threads);
  parallel_for(context, threads, ring.count * vectors.parts, [&](int64_t task) {
    const RingCursor& cursor = problem.ring.cursors[task / vectors.parts];
    const Range channels = vectors[task % vectors.parts].scaled(kLanes, problem.op.channels);
    if (!cursor.is_idle()) replay_block(problem.op, problem.ring, cursor, channels);
  });
}

}  // namespace

void causal_conv1d_replay(const Replay<CausalConv1d>& problem, const Context& context) {
  static constexpr Candidate<Replay<CausalConv1d>, Context> kCandidates[] = {
      {"replay", run_conv_replay}};
  run_best(kCandidates, problem, context);
}

void causal_conv1d(const CausalConv1d& op, const Context& context) {
  const int64_t run = std::max<int64_t>(128, 4 * op.width);
  const int64_t threads =
      useful_threads(context, (12.0 + op.width) * op.sequences.tokens * op.channels);

  std::vector<ConvBlock> runs;
  for (int64_t b = 0; b < op.sequences.count; ++b) {
    const int64_t length = op.sequences.length(b);
    for (int64_t t = 0; t == 0 || t < length; t += run) {
      runs.push_back({b, {t, std::min(length, t + run)}, {}});
    }
  }
  const auto run_count = static_cast<int64_t>(runs.size());
  const Split vectors =
      split_evenly(ceil_div(op.channels, kLanes), most_conv_vectors(op), run_count, threads);
  parallel_for(context, threads, run_count * vectors.parts, [&](int64_t task) {
    ConvBlock block = runs[task / vectors.parts];
    block.channels = vectors[task % vectors.parts].scaled(kLanes, op.channels);
    convolve_block(op, block);
  });
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
