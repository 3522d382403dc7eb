// Pool, with SIMD lanes along the channels. A task owns some output pixels, and takes each one's
// taps in registers. The cache's bandwidth bounds it.
#include "ops/module/pool.h"

#include <cmath>

#include "cpu/module/plane.h"
#include "cpu/tasks.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

// The taps of `output` whose inputs lie in [low, high).
Range taps_within(const Window& window, int64_t output, int64_t low, int64_t high) {
  const int64_t first = output * window.stride - window.pad;
  const auto taps_below = [&](int64_t limit) HWY_ATTR {
    const int64_t distance = std::max<int64_t>(limit - first, 0);
    return std::min(window.taps,
                    window.dilation == 1 ? distance : ceil_div(distance, window.dilation));
  };
  return {taps_below(low), taps_below(high)};
}

// Joins a row of taps to `totals`. The maximum passes a NaN on.
void pool_taps(Matrix x, int64_t taps, int64_t channels, bool is_max, float* totals) {
  for_each_vector(channels, [&](int64_t c, int64_t lanes) SSMRT_INLINE_LAMBDA {
    Vec total = load(totals + c);
    for (int64_t tap = 0; tap < taps; ++tap) {
      const Vec value = load(x.data + tap * x.pitch + c, lanes);
      total = is_max ? hn::IfThenElse(hn::Or(hn::Gt(value, total), hn::IsNaN(value)), value, total)
                     : hn::Add(total, value);
    }
    store(total, totals + c);
  });
}

void pool_pixels(const Pool& op, Range pixels) {
  const Window &down = op.rows, &across = op.columns;
  const int64_t *from = op.x.strides, *to = op.y.strides;
  const Tile converted(op.x.type == DType::kFloat32 ? 0 : std::min(across.taps, across.input),
                       op.channels);
  const Buffer totals(op.channels);
  for (int64_t pixel = pixels.begin; pixel < pixels.end; ++pixel) {
    const int64_t line = pixel / across.output, column = pixel % across.output;
    const int64_t image = line / down.output, row = line % down.output;
    const Range rows = taps_within(down, row, 0, down.input);
    const Range columns = taps_within(across, column, 0, across.input);
    const int64_t left = column * across.stride - across.pad + columns.begin * across.dilation;
    fill(totals.data(), op.channels, op.is_max ? -INFINITY : 0.0f);
    for (int64_t tap = rows.begin; tap < rows.end && columns.size() > 0; ++tap) {
      const int64_t source = row * down.stride - down.pad + tap * down.dilation;
      const Plane taps = plane_of(op.x, image * from[0] + source * from[1] + left * from[2],
                                  across.dilation * from[2], 1);
      pool_taps(view_plane(taps, columns.size(), op.channels, converted[0], converted.pitch()),
                columns.size(), op.channels, op.is_max, totals.data());
    }
    if (!op.is_max) {
      const auto counted = [](const Window& window, int64_t output, const auto& margins) HWY_ATTR {
        return taps_within(window, output, -margins.before, window.input + margins.after).size();
      };
      const int64_t count =
          counted(down, row, op.counted_rows) * counted(across, column, op.counted_columns);
      scale(totals.data(), op.channels, 1.0f / static_cast<float>(count), totals.data());
    }
    write_plane(totals.data(), 0, 1, op.channels,
                plane_of(op.y, image * to[0] + row * to[1] + column * to[2], 0, 1));
  }
}

}  // namespace

void pool(const Pool& op, const Context& context) {
  const int64_t pixels = op.batch * op.rows.output * op.columns.output;
  const int64_t threads = useful_threads(
      context, (8.0 + 2 * op.rows.taps * op.columns.taps) * pixels * padded(op.channels));
  const Split split = split_evenly(pixels, pixels, 1, threads);
  parallel_for(context, threads, split.parts, [&](int64_t task) { pool_pixels(op, split[task]); });
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
