// MaxPool and AveragePool.
#include <cmath>

#include "compiler/module/lowering/windows.h"

namespace ssmrt::module {
namespace {

// The Pool kernel has its lanes along the channels, so fewer than this would leave it mostly idle.
constexpr int64_t kFewChannels = 8, kMostShiftedTaps = 32;

// The maximum or the sum over a window along one axis, as elementwise steps on shifted views.
View combine_taps(Builder& build, View x, int64_t axis, const Window& window, bool is_max) {
  const int64_t reach =
      (window.output - 1) * window.stride + (window.taps - 1) * window.dilation + 1;
  const auto margin = [&](int64_t length) {
    return build.filled(x.type, x.sliced(axis, 0, std::max<int64_t>(length, 0)).shape,
                        is_max ? -INFINITY : 0);
  };
  x = build.concat({margin(window.pad), x, margin(reach - window.pad - window.input)}, axis);
  View y = x.sliced(axis, 0, window.output, window.stride);
  for (int64_t tap = 1; tap < window.taps; ++tap) {
    y = build.binary(is_max ? Opcode::kMax : Opcode::kAdd, y,
                     x.sliced(axis, tap * window.dilation, window.output, window.stride),
                     is_max ? x.type : DType::kFloat32);
  }
  return y;
}

// Whether every window of an average has all its taps counted.
template <class Margins>
bool counts_all_taps(const Window& window, const Margins& counted) {
  const int64_t last = (window.output - 1) * window.stride + (window.taps - 1) * window.dilation;
  return window.pad <= counted.before && last - window.pad < window.input + counted.after;
}

View run_kernel(Builder& build, const View& x, const Pool& pool) {
  const View y =
      build.temporary(x.type, {pool.batch, pool.rows.output, pool.columns.output, pool.channels});
  build.add(PoolStep{build.with_contiguous_rows(x), y, pool});
  return y;
}

// x and the result are (batch, rows, columns, channels).
View pool_image(Builder& build, const View& x, const Pool& pool) {
  const Window &rows = pool.rows, &columns = pool.columns;
  const bool is_separable = pool.is_max || (counts_all_taps(rows, pool.counted_rows) &&
                                            counts_all_taps(columns, pool.counted_columns));
  if (is_separable && pool.channels < kFewChannels &&
      rows.taps + columns.taps <= kMostShiftedTaps) {
    const View y =
        combine_taps(build, combine_taps(build, x, 1, rows, pool.is_max), 2, columns, pool.is_max);
    const auto taps = static_cast<double>(rows.taps * columns.taps);
    return pool.is_max ? y : build.map(x.type, {y}, {with_constant(Opcode::kDivide, taps)});
  }
  if (!pool.is_max || std::min(rows.taps, columns.taps) < 5) return run_kernel(build, x, pool);
  // A large maximum takes the rows and the columns in turn.
  Pool down = pool, across = pool;
  down.columns = {columns.input, columns.input};
  across.rows = {rows.output, rows.output};
  return run_kernel(build, run_kernel(build, x, down), across);
}

void lower_pool(const Site& in) {
  const Ints taps = in.node.integers("kernel_shape");
  const int64_t axes = taps.size();
  in.require(in[0].rank() == axes + 2, "its input has the wrong number of axes");
  const auto entry = [&](const char* name, int64_t axis) {
    const Ints given = in.node.integers(name, Ints(axes, 1));
    in.require(given.size() == taps.size() && given[axis] > 0 && given[axis] <= kMostWindowSize,
               "it needs a positive size, stride and dilation for each axis");
    return given[axis];
  };
  const View x = as_image(in[0]);
  Pool pool{};
  pool.batch = x.shape[0];
  pool.channels = x.shape[3];
  pool.is_max = in.node.type == "MaxPool";
  for (int64_t axis = 0; axis < axes; ++axis) {
    const bool is_last = axis == axes - 1;
    const Window window{in[0].shape[2 + axis], 1, entry("kernel_shape", axis),
                        entry("strides", axis), entry("dilations", axis)};
    in.require(window.input > 0, "its input must not be empty in space");
    const Padding padding = padding_of(in, axis, axes, window);
    in.require(std::max(padding.before, padding.after) < window.taps,
               "its pads must be smaller than its window");
    (is_last ? pool.columns : pool.rows) = slide(window, padding, in.node.integer("ceil_mode", 0));
    if (in.node.integer("count_include_pad", 0)) {
      (is_last ? pool.counted_columns : pool.counted_rows) = {padding.before, padding.after};
    }
  }
  in.define(from_image(pool_image(in.build, x, pool), axes + 2));
}

const char* pool_declines(const Query& in) {
  const size_t axes = in.node.integers("kernel_shape").size();
  if (axes != 1 && axes != 2) return "it is not over one axis or two";
  // onnxruntime pads these by a rule of its own.
  const Ints dilations = in.node.integers("dilations", {1});
  const bool is_dilated =
      std::count(dilations.begin(), dilations.end(), 1) != static_cast<ptrdiff_t>(dilations.size());
  const bool pads_itself = in.node.text("auto_pad", "NOTSET").rfind("SAME", 0) == 0;
  return is_dilated && pads_itself ? "it has both auto_pad and dilations" : nullptr;
}

}  // namespace

Operators pool_operators() {
  return {
      {"MaxPool", lower_pool, kRealsOnly, 0, pool_declines},
      {"AveragePool", lower_pool, kRealsOnly, 0, pool_declines},
  };
}

}  // namespace ssmrt::module
