// The depthwise kernel with SIMD lanes along the channels. A task owns a rectangle of outputs and a
// block of channels, and computes it row by row in strips (see stencil.h). Memory bandwidth bounds
// small filters, and FMA throughput large ones.
#include "cpu/conv/depthwise_tilings.h"
#include "cpu/conv/stencil.h"
#include "cpu/simd/activation.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/transpose.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

// The input rows under the filter, as fp32 with a channel for each filter of the block.
class RowWindow {
 public:
  RowWindow(const DepthwiseConv& op, int64_t image, Range columns, Range filters, bool staged)
      : op_(op),
        x_(op.type, op.x, op.channels),
        first_pixel_(image * op.rows.input * op.columns.input + columns.begin),
        width_(columns.size()),
        filters_(filters),
        staged_(staged),
        held_(staged ? std::min(op.rows.input, reach(op.rows, 1)) : 0, -1),
        ring_(static_cast<int64_t>(held_.size()) * width_ * padded(filters.size()) + kLanes),
        pixel_(op.multiplier > 1 ? filters.size() + 1 : 0) {}

  const float* data() const {
    return staged_ ? ring_.data() : x_.view(0, filters_.begin, 0, nullptr);
  }
  int64_t pitch() const { return staged_ ? padded(filters_.size()) : op_.channels; }

  // Where a row starts, from data() on.
  int64_t offset(int64_t row) {
    const int64_t pixel = first_pixel_ + row * op_.columns.input;
    if (!staged_) return pixel * pitch();
    const int64_t slot = row % static_cast<int64_t>(held_.size()), start = slot * width_ * pitch();
    if (held_[slot] != row) {
      stage(pixel, &ring_[start]);
      held_[slot] = row;
    }
    return start;
  }

 private:
  void stage(int64_t pixel, float* to) const {
    const int64_t multiplier = op_.multiplier, first = filters_.begin / multiplier;
    if (multiplier == 1) return x_.read(pixel, width_, first, filters_.size(), to, pitch());
    const int64_t channels = ceil_div(filters_.end, multiplier) - first;
    for (int64_t i = 0; i < width_; ++i, to += pitch()) {
      const float* from = x_.view(pixel + i, first, channels, pixel_.data());
      for (int64_t f = filters_.begin, next = (first + 1) * multiplier; f < filters_.end;
           next += multiplier, ++from) {
        for (; f < std::min(next, filters_.end); ++f) to[f - filters_.begin] = *from;
      }
    }
  }

  const DepthwiseConv& op_;
  const Input x_;
  const int64_t first_pixel_, width_;
  const Range filters_;
  const bool staged_;
  std::vector<int64_t> held_;  // the row in each slot of the ring
  const Buffer ring_, pixel_;
};

void convolve_rectangle(const DepthwiseConv& op, int64_t image, Range rows, Range columns,
                        Range filters, bool staged) {
  const int64_t count = filters.size(), all_filters = op.channels * op.multiplier;
  const int64_t taps = op.rows.taps * op.columns.taps;
  // The last vector overlaps the one before it, so that none is partial.
  const auto start_of = [&](int64_t f) { return std::min(f, count - kLanes); };
  const Buffer weights(padded(count) * taps);  // (vectors, taps, lanes)
  for (int64_t f = 0; f < count; f += kLanes) {
    transpose(op.weight + (filters.begin + start_of(f)) * taps, taps, kLanes, taps,
              &weights[f * taps], kLanes);
  }

  const Range inputs = inputs_of(op.columns, columns);
  RowWindow window(op, image, inputs, filters, staged);
  const Stencil stencil(op.columns, columns.begin, columns.size(), inputs.begin, window.pitch(),
                        kLanes);
  const Output y(op.type, op.y, all_filters);
  const bool in_place = op.type == DType::kFloat32;
  const Tile scratch(in_place ? 0 : kStrip, count);
  const int64_t out_pitch = in_place ? all_filters : scratch.pitch();
  std::vector<StencilLine> lines(op.rows.taps);

  for (int64_t row = rows.begin; row < rows.end; ++row) {
    int64_t line_count = 0;
    for (int64_t tap = 0; tap < op.rows.taps; ++tap) {
      const int64_t source = row * op.rows.stride - op.rows.pad + tap * op.rows.dilation;
      if (source < 0 || source >= op.rows.input) continue;
      lines[line_count++] = {window.offset(source), tap * op.columns.taps * kLanes};
    }
    for (int64_t strip = 0; strip < stencil.strips(); ++strip) {
      const int64_t pixel =
          (image * op.rows.output + row) * op.columns.output + columns.begin + strip * kStrip;
      float* out = y.place(pixel, filters.begin, scratch[0]);
      for (int64_t f = 0; f < count; f += kLanes) {
        const int64_t at = start_of(f);
        stencil.apply_vectors(
            strip,
            {window.data() + at, &weights[f * taps], lines.data(), line_count, out + at, out_pitch},
            advanced(op.bias, filters.begin + at));
      }
      activate(op.activation, out, out_pitch, stencil.strip_size(strip), count);
      if (!in_place)
        y.write(pixel, stencil.strip_size(strip), filters.begin, count, out, out_pitch);
    }
  }
}

constexpr int64_t kMostStrips = 224 / kStrip;  // of a rectangle

// The input pixels under one row of a rectangle's outputs.
int64_t window_pixels(const DepthwiseConv& op) {
  return std::min(op.rows.input, reach(op.rows, 1)) *
         std::min(op.columns.input, reach(op.columns, kMostStrips * kStrip));
}

}  // namespace

std::optional<Declined> across_channels_declines(const DepthwiseConv& op, const Context&) {
  if (!op.channels_last) return Declined::kOption;
  if (op.channels * op.multiplier < kLanes) return Declined::kTooSmall;
  if (window_pixels(op) > kMostStagedFloats / (2 * kLineFloats)) return Declined::kTooLarge;
  return std::nullopt;
}

void convolve_across_channels(const DepthwiseConv& op, const Context& context) {
  const int64_t filters = op.channels * op.multiplier, taps = op.rows.taps * op.columns.taps;
  // A block's window and weights should stay in the L2 cache.
  constexpr int64_t kCachedFloats = 1 << 16, kLine = kLineFloats / kLanes;
  const int64_t most_vectors =
      std::max(kLine, kCachedFloats / ((window_pixels(op) + taps) * kLanes));
  // A narrow block of channels, if read in place, would use only a few of the cache's sets.
  const bool thin = most_vectors < 4 * kLine && most_vectors < filters / kLanes;
  const bool staged = op.type != DType::kFloat32 || op.multiplier > 1 || thin;

  // Threads that share a pixel would share its cache lines, so they divide space, not channels.
  const int64_t threads = threads_for(op, context);
  const Split vectors = split_evenly(filters / kLanes, most_vectors, 1, 1);
  const int64_t blocks = op.batch * vectors.parts;
  const Split strips = split_evenly(ceil_div(op.columns.output, kStrip), kMostStrips, blocks,
                                    op.rows.output > 1 ? 1 : threads);
  const Split rows = split_evenly(op.rows.output, op.rows.output, blocks * strips.parts, threads);

  parallel_for(context, threads, blocks * rows.parts * strips.parts, [&](int64_t task) {
    const int64_t block = task % vectors.parts, rectangle = task / vectors.parts;
    Range own = vectors[block].scaled(kLanes, filters);
    if (block == vectors.parts - 1) own.end = filters;
    convolve_rectangle(
        op, rectangle / strips.parts / rows.parts, rows[rectangle / strips.parts % rows.parts],
        strips[rectangle % strips.parts].scaled(kStrip, op.columns.output), own, staged);
  });
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
