// A task owns a run of positions along one direction and a block of channels, with vectors along
// the channels. Memory bandwidth bounds the kernel.
#include <vector>

#include "cpu/conv/window.h"
#include "cpu/tasks.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

void convolve_direction(const DirectionalConv1d& op, int64_t sequence, int64_t direction,
                        Range positions, Range channels) {
  const Input x(op.type, op.x);
  const Output y(op.type, op.y, op.count * op.channels);
  const Walk walk =
      op.directions.walk(direction, op.sequences.begin(sequence), op.sequences.max_length);
  const int64_t count = channels.size(), first = direction * op.channels + channels.begin;
  const int64_t tail = op.width - 1;
  const Tile taps(op.width, count), ring(op.width + 1, count);
  gather_taps(op.weight + first * op.width, count, op.width, taps);

  std::vector<const float*> window(op.width);
  for (int64_t at = positions.begin - tail; at < positions.end; ++at) {
    float* scratch = ring[(at + tail) % op.width];
    std::copy(window.begin() + 1, window.end(), window.begin());
    if (at < 0) fill(scratch, count, 0.0f);
    window[tail] = at < 0 ? scratch : x.view(walk.token(at), channels.begin, count, scratch);
    if (at < positions.begin) continue;
    float* out = y.place(walk.token(at), first, ring[op.width]);
    convolve_token(window.data(), taps, op.width, advanced(op.bias, first), op.silu, count, out);
    y.commit(walk.token(at), first, count, out);
  }
}

}  // namespace

void directional_conv1d(const DirectionalConv1d& op, const Context& context) {
  const int64_t length = op.sequences.max_length, run = tokens_in_conv_task(op.width);
  const int64_t runs = ceil_div(length, run), repeats = op.sequences.count * runs * op.count;
  const int64_t threads =
      useful_threads(context, (12.0 + op.width) * op.sequences.tokens * op.count * op.channels);
  const Split vectors =
      split_evenly(ceil_div(op.channels, kLanes), vectors_in_conv_task(op.width), repeats, threads);
  parallel_for(context, threads, repeats * vectors.parts, [&](int64_t task) {
    const int64_t walk = task / vectors.parts / runs, number = task / vectors.parts % runs;
    convolve_direction(op, walk / op.count, walk % op.count,
                       Range{number, number + 1}.scaled(run, length),
                       vectors[task % vectors.parts].scaled(kLanes, op.channels));
  });
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
