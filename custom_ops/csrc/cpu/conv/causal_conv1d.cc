// A task owns a run of one sequence's tokens and a block of channels, with vectors along the
// channels. It reads each input row from memory once, which bounds the kernel.
#include <vector>

#include "cpu/conv/window.h"
#include "cpu/tasks.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

struct ConvBlock {
  int64_t sequence;
  Range tokens;  // within the sequence
  Range channels;
};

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
    convolve_token(window.data(), taps, op.width, advanced(op.bias, first), op.silu, count, out);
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

}  // namespace

void causal_conv1d(const CausalConv1d& op, const Context& context) {
  const int64_t most_vectors = vectors_in_conv_task(op.width), run = tokens_in_conv_task(op.width);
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
      split_evenly(ceil_div(op.channels, kLanes), most_vectors, run_count, threads);
  parallel_for(context, threads, run_count * vectors.parts, [&](int64_t task) {
    ConvBlock block = runs[task / vectors.parts];
    block.channels = vectors[task % vectors.parts].scaled(kLanes, op.channels);
    convolve_block(op, block);
  });
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
