#include "cpu/module/patches.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

// x with the strides of the output's pixels.
Strided sampled_input(const Conv& op) {
  Strided x = op.x;
  x.strides[1] *= op.filter.rows.stride;
  x.strides[2] *= op.filter.columns.stride;
  return x;
}

HWY_INLINE int64_t span_of(const Window& window) { return (window.taps - 1) * window.dilation + 1; }

// Writes whole vectors.
HWY_INLINE void copy_run(const float* from, int64_t count, float* to) {
  for (int64_t i = 0; i < count; i += kLanes) store(load(from + i, count - i), to + i);
}

}  // namespace

Patches::Patches(const Conv& op, Range channels, Range depth)
    : op_(op), x_(static_cast<const float*>(op.x.data) + channels.begin) {
  if (are_in_place(op)) {
    x_ += depth.begin;
    return;
  }
  const Window &down = op.filter.rows, &across = op.filter.columns;
  const int64_t width = channels.size();
  for (int64_t k = depth.begin; k < depth.end; k += taps_.back().count) {
    const int64_t tap = k / width, channel = k % width;
    const int64_t row = tap / across.taps * down.dilation,
                  column = tap % across.taps * across.dilation;
    const Run run{row * op.x.strides[1] + column * op.x.strides[2] + channel, k - depth.begin,
                  std::min(width - channel, depth.end - k), row, column};
    taps_.push_back(run);
    if (!merged_.empty() && merged_.back().from + merged_.back().count == run.from) {
      merged_.back().count += run.count;
    } else {
      merged_.push_back(run);
    }
  }
}

bool Patches::are_in_place(const Conv& op) {
  const auto samples = [](const Window& window) {
    return window.taps == 1 && window.pad == 0 &&
           (window.output - 1) * window.stride < window.input;
  };
  const Strided x = sampled_input(op);
  return samples(op.filter.rows) && samples(op.filter.columns) && Pixels(x, op).is_matrix();
}

Matrix Patches::read(Range pixels, float* scratch, int64_t pitch) const {
  if (taps_.empty()) {
    const Strided x = sampled_input(op_);
    const int64_t step = Pixels(x, op_).pitch();
    return {x_ + pixels.begin * step, step};
  }
  const Window down = op_.filter.rows, across = op_.filter.columns;
  const int64_t* strides = op_.x.strides;
  const int64_t line = pixels.begin / across.output;
  int64_t image = line / down.output, row = line % down.output,
          column = pixels.begin % across.output;
  for (float *to = scratch, *end = to + pixels.size() * pitch; to != end; to += pitch) {
    const int64_t top = row * down.stride - down.pad, left = column * across.stride - across.pad;
    const int64_t corner = image * strides[0] + top * strides[1] + left * strides[2];
    if (top >= 0 && left >= 0 && top + span_of(down) <= down.input &&
        left + span_of(across) <= across.input) {
      for (const Run& run : merged_) copy_run(x_ + (corner + run.from), run.count, to + run.to);
    } else {
      for (const Run& run : taps_) {
        const int64_t r = top + run.row, c = left + run.column;
        if (r >= 0 && c >= 0 && r < down.input && c < across.input) {
          copy_run(x_ + (corner + run.from), run.count, to + run.to);
        } else {
          fill(to + run.to, run.count, 0.0f);
        }
      }
    }
    if (++column < across.output) continue;
    column = 0;
    if (++row == down.output) row = 0, ++image;
  }
  return {scratch, pitch};
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
