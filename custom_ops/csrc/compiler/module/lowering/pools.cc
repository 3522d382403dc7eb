// MaxPool and AveragePool.
#include "compiler/module/lowering/windows.h"

namespace ssmrt::module {
namespace {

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
  const View x = in.build.with_contiguous_rows(as_image(in[0]));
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
  const View y = in.build.temporary(
      x.type, {pool.batch, pool.rows.output, pool.columns.output, pool.channels});
  in.build.add(PoolStep{x, y, pool});
  in.define(from_image(y, axes + 2));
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
