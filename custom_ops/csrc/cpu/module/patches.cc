#include "cpu/module/patches.h"

#include "cpu/simd/convert.h"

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

// Copies `count` floats for each of `rows` rows, and writes whole vectors.
HWY_INLINE void copy_rows(Matrix from, int64_t rows, int64_t count, float* to, int64_t pitch) {
  if (count > kLanes) return upcast(DType::kFloat32, from.data, from.pitch, rows, count, to, pitch);
  for (int64_t r = 0; r < rows; ++r) store(load(from.data + r * from.pitch, count), to + r * pitch);
}

void scale_rows(Matrix from, const float* factors, int64_t rows, int64_t count, float* to,
                int64_t pitch) {
  for (int64_t r = 0; r < rows; ++r, from.data += from.pitch, to += pitch) {
    for_each_vector(count, [&](int64_t i, int64_t lanes) SSMRT_INLINE_LAMBDA {
      store(hn::Mul(load(from.data + i, lanes), load(factors + i, lanes)), to + i);
    });
  }
}

}  // namespace

Patches::Patches(const Conv& op, Range channels, Range depth)
    : op_(op),
      x_(static_cast<const float*>(op.x.data) + channels.begin),
      first_channel_(channels.begin + depth.begin) {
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
    if (!merged_.empty() && merged_.back().row == row &&
        merged_.back().from + merged_.back().count == run.from) {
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
  return !op.input_scale.data && samples(op.filter.rows) && samples(op.filter.columns) &&
         Pixels(x, op).is_matrix();
}

Matrix Patches::read(Range pixels, float* scratch, int64_t pitch) const {
  if (taps_.empty()) {
    const Strided x = sampled_input(op_);
    const int64_t step = Pixels(x, op_).pitch();
    return {x_ + pixels.begin * step, step};
  }
  const Window &down = op_.filter.rows, &across = op_.filter.columns;
  const int64_t* strides = op_.x.strides;
  // The columns whose patches have no padding at their sides.
  const int64_t room = across.input + across.pad - (across.taps - 1) * across.dilation;
  const Range inner{ceil_div(across.pad, across.stride),
                    std::min(across.output, ceil_div(room, across.stride))};
  for (int64_t pixel = pixels.begin, count; pixel < pixels.end; pixel += count) {
    const int64_t line = pixel / across.output, column = pixel % across.output;
    const bool is_inner = column >= inner.begin && column < inner.end;
    count = is_inner ? std::min(inner.end - column, pixels.end - pixel) : 1;
    const int64_t top = line % down.output * down.stride - down.pad,
                  left = column * across.stride - across.pad;
    const int64_t corner = line / down.output * strides[0] + top * strides[1] + left * strides[2];
    for (const Run& run : is_inner ? merged_ : taps_) {
      float* to = scratch + (pixel - pixels.begin) * pitch + run.to;
      const int64_t r = top + run.row, c = left + run.column;
      if (r >= 0 && c >= 0 && r < down.input && c < across.input) {
        const Matrix from{x_ + (corner + run.from), across.stride * strides[2]};
        if (const Strided& gate = op_.input_scale; gate.data) {
          const int64_t at = line / down.output * gate.strides[0] + first_channel_;
          scale_rows(from, static_cast<const float*>(gate.data) + at, count, run.count, to, pitch);
        } else {
          copy_rows(from, count, run.count, to, pitch);
        }
      } else {
        for (int64_t i = 0; i < count; ++i) fill(to + i * pitch, run.count, 0.0f);
      }
    }
  }
  return {scratch, pitch};
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
