// The inner loop of the tiled depthwise convolutions.
//
// A strip is up to kStrip output vectors in a line, held in registers. Along the strip, taps that
// lie a stride apart read the same inputs, so each is loaded once for a whole run of taps. Across
// it, the filter is a list of lines.
#pragma once

#include <vector>

#include "cpu/simd/simd.h"
#include "ops/depthwise_conv.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

// Divides the sides of the usual feature maps, and leaves registers for a run's weights.
inline constexpr int64_t kStrip = kRegisters == 32 ? 14 : 7;

// Offsets, in floats, of one line of the filter.
struct StencilLine {
  int64_t input, weight;
};

struct StencilOperands {
  const float* input;  // plus a line's offset, the line's element at the stencil's `origin`
  const float* weights;
  const StencilLine* lines;
  int64_t line_count;
  float* out;
  int64_t out_pitch;
};

class Stencil {
 public:
  // For `outputs` of `axis`, of whose inputs the one at `origin` is the first in memory. The
  // pitches are the floats between neighbours along the axis.
  Stencil(const DepthwiseConv::Axis& axis, int64_t first_output, int64_t outputs, int64_t origin,
          int64_t input_pitch, int64_t weight_pitch);

  int64_t strips() const { return ceil_div(outputs_, kStrip); }
  int64_t strip_size(int64_t strip) const { return std::min(kStrip, outputs_ - strip * kStrip); }

  // Writes the strip's output vectors. Each weight is a vector, or a float that all lanes share.
  void apply_vectors(int64_t strip, const StencilOperands& operands, const float* bias) const;
  void apply_shared(int64_t strip, const StencilOperands& operands, const float* bias) const;

  // Taps of one strip, where tap t meets input o + t for output o.
  struct Run {
    int64_t input, weight;  // offsets of the first of each
    int32_t taps;
    uint32_t present;  // bit i: input i is needed and is no padding
  };

 private:
  template <bool kShared>
  void apply(int64_t strip, const StencilOperands& operands, const float* bias) const;

  int64_t outputs_, input_step_, weight_step_, runs_per_strip_;
  std::vector<Run> runs_;
};

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
