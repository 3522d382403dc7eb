// The tiled depthwise kernels. Each plans a problem, or declines it before anything is allocated.
#pragma once

#include <variant>

#include "cpu/simd.h"
#include "cpu/tasks.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

enum class Decline {
  kChannelsFirst,   // a vector of channels is not contiguous
  kTooFewChannels,  // they do not fill a vector
  kTileTooLarge,    // the filter reaches too far for its inputs to be staged
};

template <class Plan>
using Planned = std::variant<Plan, Decline>;

inline constexpr int64_t kMostStagedFloats = 1 << 22;

// Vectors along the channels.
struct ChannelTiling {
  Split vectors, rows, strips;
  bool staged;  // input rows are copied to scratch first
  int64_t threads;

  static Planned<ChannelTiling> plan(const DepthwiseConv& op, int64_t threads);
  void run(const DepthwiseConv& op, const Context& context) const;
};

// Vectors along the columns of one channel.
struct SpaceTiling {
  Split planes, strips, vectors;
  int64_t threads;

  static Planned<SpaceTiling> plan(const DepthwiseConv& op, int64_t threads);
  void run(const DepthwiseConv& op, const Context& context) const;
};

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
