// The tiled depthwise kernels, and the geometry they share.
#pragma once

#include "cpu/simd/simd.h"
#include "cpu/tasks.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

// A tiling declines filters that reach so far that a task would stage more than this.
inline constexpr int64_t kMostStagedFloats = 1 << 22;

// Vectors along the channels. Needs them last, and enough to fill a vector.
std::optional<Declined> across_channels_declines(const DepthwiseConv& op, const Context& context);
void convolve_across_channels(const DepthwiseConv& op, const Context& context);

// Vectors along the columns of one channel.
std::optional<Declined> across_space_declines(const DepthwiseConv& op, const Context& context);
void convolve_across_space(const DepthwiseConv& op, const Context& context);

constexpr int64_t output_count(const DepthwiseConv& op) {
  return op.batch * op.channels * op.multiplier * op.rows.output * op.columns.output;
}

HWY_INLINE int64_t threads_for(const DepthwiseConv& op, const Context& context) {
  return useful_threads(context, (12.0 + op.rows.taps * op.columns.taps) * output_count(op));
}

// How many inputs, padding included, `outputs` consecutive outputs read.
constexpr int64_t reach(const DepthwiseConv::Axis& axis, int64_t outputs) {
  return (outputs - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1;
}

// The inputs that `outputs` read, without the padding.
HWY_INLINE Range inputs_of(const DepthwiseConv::Axis& axis, Range outputs) {
  const int64_t first = outputs.begin * axis.stride - axis.pad;
  return {std::clamp<int64_t>(first, 0, axis.input),
          std::clamp<int64_t>(first + reach(axis, outputs.size()), 0, axis.input)};
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
