// Ops that only rearrange elements. Most change a view and add no step.
#include "compiler/module/lowering/norms.h"

namespace ssmrt::module {
namespace {

void lower_identity(const Site& in) { in.define(in[0]); }

const char* dropout_declines(const Query& in) {
  const bool may_train = in.node.has(2) && in.graph.scalar(in.node.inputs[2]) != 0.0;
  return may_train ? "it may be in training mode" : nullptr;
}

void lower_reshape(const Site& in) {
  const View& x = in[0];
  Ints shape = in.integers(1);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] != 0 || in.node.integer("allowzero", 0)) continue;
    in.require(axis < x.shape.size(), "it copies the size of an axis that its input lacks");
    shape[axis] = x.shape[axis];
  }
  if (const auto inferred = std::find(shape.begin(), shape.end(), -1); inferred != shape.end()) {
    *inferred = 1;
    const int64_t others = count_of(shape);
    // Beside an empty axis, the size is what it would be if no axis were empty.
    const auto nonzero = [](Ints sizes) {
      std::replace(sizes.begin(), sizes.end(), 0, 1);
      return count_of(sizes);
    };
    *inferred = others ? x.elements() / others : nonzero(x.shape) / nonzero(shape);
  }
  const std::optional<View> group_norm = lower_reshaped_group_norm(in, shape);
  in.define(group_norm ? *group_norm : in.build.reshape(x, shape));
}

void lower_flatten(const Site& in) {
  const View& x = in[0];
  const int64_t given = in.node.integer("axis", 1);
  const auto middle = x.shape.begin() + (given == x.rank() ? given : in.axis(given, x.rank()));
  in.define(in.build.reshape(
      x, {count_of(Ints(x.shape.begin(), middle)), count_of(Ints(middle, x.shape.end()))}));
}

void lower_squeeze(const Site& in) {
  View y = in[0];
  Ints axes = in.integers(1, "axes");
  for (int64_t& axis : axes) axis = in.axis(axis, y.rank());
  for (int64_t axis = y.rank() - 1; axis >= 0; --axis) {
    if (axes.empty() ? y.shape[axis] != 1 : !std::count(axes.begin(), axes.end(), axis)) continue;
    in.require(y.shape[axis] == 1, "it removes an axis whose size is not 1");
    y = y.without_axis(axis);
  }
  in.define(y);
}

void lower_unsqueeze(const Site& in) {
  View y = in[0];
  Ints axes = in.integers(1, "axes");
  axes = in.axes(axes, y.rank() + axes.size());
  std::sort(axes.begin(), axes.end());
  for (int64_t axis : axes) y = y.with_axis(axis);
  in.define(y);
}

void lower_transpose(const Site& in) {
  const Ints forwards = iota(in[0].rank());
  const Ints axes = in.node.integers("perm", Ints(forwards.rbegin(), forwards.rend()));
  in.require(axes.size() == forwards.size(), "perm must name every axis");
  in.define(in[0].permuted(in.axes(axes, in[0].rank())));
}

void lower_expand(const Site& in) {
  in.define(in[0].broadcast(broadcast_shape(in[0].shape, in.integers(1))));
}

void lower_tile(const Site& in) {
  View y = in[0];
  const Ints repeats = in.integers(1);
  in.require(repeats.size() == y.shape.size(), "it needs a count for each axis");
  Ints shape = y.shape;
  for (int64_t axis = y.rank() - 1; axis >= 0; --axis) {
    y = y.with_axis(axis, repeats[axis]);
    shape[axis] *= repeats[axis];
  }
  in.define(in.build.reshape(y, shape));
}

void lower_slice(const Site& in) {
  View y = in[0];
  const Ints starts = in.integers(1, "starts"), ends = in.integers(2, "ends");
  Ints axes = in.integers(3, "axes"), steps = in.integers(4, "steps");
  axes = in.axes(axes.empty() ? iota(starts.size()) : axes, y.rank());
  if (steps.empty()) steps.assign(starts.size(), 1);
  in.require(
      ends.size() == starts.size() && axes.size() == starts.size() && steps.size() == starts.size(),
      "its starts, ends, axes and steps differ in length");
  for (size_t at = 0; at < axes.size(); ++at) {
    const int64_t size = y.shape[axes[at]];
    in.require(steps[at] != 0, "a step must not be 0");
    if (size == 0) continue;
    const int64_t step = std::clamp(steps[at], -size, size), backwards = step < 0;
    const auto position = [&](int64_t given, int64_t least) {
      return std::clamp(given < 0 ? given + size : given, least, size - backwards);
    };
    // For onnxruntime, the largest integer means the far end in either direction.
    const bool to_the_start = backwards && (ends[at] == INT64_MAX || ends[at] == INT32_MAX);
    const int64_t first = position(starts[at], 0);
    const int64_t end = to_the_start ? -1 : position(ends[at], -backwards);
    const int64_t span = std::max<int64_t>(backwards ? first - end : end - first, 0);
    y = y.sliced(axes[at], first, (span + std::abs(step) - 1) / std::abs(step), step);
  }
  in.define(y);
}

void lower_split(const Site& in) {
  const View& x = in[0];
  const int64_t axis = in.axis(in.node.integer("axis", 0), x.rank());
  const int64_t size = x.shape[axis], parts = in.node.outputs.size();
  Ints sizes = in.integers(1, "split");
  if (sizes.empty()) {
    in.require(in.node.has("num_outputs") || size % parts == 0, "it cannot split evenly");
    sizes.assign(parts, (size + parts - 1) / parts);
    sizes.back() = size - (parts - 1) * sizes[0];
  }
  in.require(sizes.size() == in.node.outputs.size(), "it needs a size for each output");
  int64_t first = 0;
  for (int64_t part = 0; part < parts; first += sizes[part++]) {
    in.require(sizes[part] >= 0 && sizes[part] <= size - first, "its sizes do not add up");
    in.define(x.sliced(axis, first, sizes[part]), part);
  }
  in.require(first == size, "its sizes do not add up");
}

// onnxruntime ignores the other sizes of an empty input.
void lower_concat(const Site& in) {
  std::vector<View> all, filled;
  for (size_t port = 0; port < in.node.inputs.size(); ++port) {
    all.push_back(in[port]);
    if (in[port].elements() > 0) filled.push_back(in[port]);
  }
  const std::vector<View>& parts = filled.empty() ? all : filled;
  in.define(in.build.concat(parts, in.axis(in.node.integer("axis", 0), parts[0].rank())));
}

// The `length` elements that a mode other than "constant" puts after x. They are views of x, and
// there are several if the padding is longer than x.
std::vector<View> continuation(const Site& in, const View& x, int64_t axis, int64_t length) {
  const std::string mode = in.node.text("mode", "constant");
  const int64_t size = x.shape[axis];
  in.require(size > 0, "it cannot extend an empty axis");
  in.require(mode == "edge" || mode == "wrap" || mode == "reflect", "it has an unknown mode");
  if (mode == "edge" || size == 1) return {x.sliced(axis, size - 1, length, 0)};
  in.require(length / size < 1000, "its padding is too long");
  std::vector<View> parts;
  for (View next = x; length > 0; length -= parts.back().shape[axis]) {
    const int64_t first = mode == "reflect";
    if (first) next = next.flipped(axis);
    parts.push_back(next.sliced(axis, first, std::min(length, size - first)));
  }
  return parts;
}

View extended(const Site& in, const View& x, int64_t axis, int64_t before, int64_t after) {
  std::vector<View> parts{x};
  for (const View& part : continuation(in, x.flipped(axis), axis, before)) {
    parts.insert(parts.begin(), part.flipped(axis));
  }
  for (const View& part : continuation(in, x, axis, after)) parts.push_back(part);
  return in.build.concat(parts, axis);
}

void lower_pad(const Site& in) {
  Builder& build = in.build;
  View y = in[0];
  const Ints pads = in.integers(1, "pads");
  const Ints axes = in.node.has(3) ? in.axes(in.integers(3), y.rank()) : iota(y.rank());
  in.require(pads.size() == 2 * axes.size(), "it needs two pads for each axis");
  const View value = in.node.has(2) && in[2].elements() > 0
                         ? build.reshape(in[2], {})
                         : build.filled(y.type, {}, in.node.real("value", 0));
  for (size_t at = 0; at < axes.size(); ++at) {
    const int64_t axis = axes[at], size = y.shape[axis];
    int64_t before = pads[at], after = pads[axes.size() + at];
    in.require(std::min(before, after) > -(int64_t{1} << 48), "it crops more than there is");
    in.require(std::max(before, after) < int64_t{1} << 48, "its result is too large");
    in.require(before + size + after >= 0, "it crops more than there is");
    const int64_t total = before + size + after, first = std::clamp<int64_t>(-before, 0, size);
    y = y.sliced(axis, first, std::max<int64_t>(size - first + std::min<int64_t>(after, 0), 0));
    before = std::clamp<int64_t>(before, 0, total);
    after = total - before - y.shape[axis];
    if (before == 0 && after == 0) continue;
    if (in.node.text("mode", "constant") != "constant") {
      y = extended(in, y, axis, before, after);
      continue;
    }
    const auto margin = [&](int64_t length) {
      Ints shape = y.shape;
      shape[axis] = length;
      return value.broadcast(shape);
    };
    y = build.concat({margin(before), y, margin(after)}, axis);
  }
  in.define(y);
}

int64_t block_size(const Site& in) {
  const int64_t block = in.node.integer("blocksize", 0);
  in.require(in[0].rank() == 4, "its input must have 4 axes");
  in.require(block > 0 && block < 1 << 20, "its blocksize is out of range");
  return block;
}

void lower_depth_to_space(const Site& in) {
  const int64_t b = block_size(in);
  const Ints& s = in[0].shape;
  const int64_t channels = s[1] / (b * b);
  const View split =
      in.node.text("mode", "DCR") == "CRD"
          ? in.build.reshape(in[0], {s[0], channels, b, b, s[2], s[3]}).permuted({0, 1, 4, 2, 5, 3})
          : in.build.reshape(in[0], {s[0], b, b, channels, s[2], s[3]})
                .permuted({0, 3, 4, 1, 5, 2});
  in.define(in.build.reshape(split, {s[0], channels, s[2] * b, s[3] * b}));
}

void lower_space_to_depth(const Site& in) {
  const int64_t b = block_size(in);
  const Ints& s = in[0].shape;
  const View split = in.build.reshape(in[0], {s[0], s[1], s[2] / b, b, s[3] / b, b});
  in.define(in.build.reshape(split.permuted({0, 3, 5, 1, 2, 4}),
                             {s[0], s[1] * b * b, s[2] / b, s[3] / b}));
}

}  // namespace

Operators movement_operators() {
  return {
      {"Identity", lower_identity, kEvaluates},
      {"Dropout", lower_identity, kEvaluates, 0, dropout_declines},
      {"Reshape", lower_reshape, kEvaluates, port_set({1})},
      {"Flatten", lower_flatten, kEvaluates},
      {"Squeeze", lower_squeeze, kEvaluates, port_set({1})},
      {"Unsqueeze", lower_unsqueeze, kEvaluates, port_set({1})},
      {"Transpose", lower_transpose, kEvaluates},
      {"Expand", lower_expand, kEvaluates, port_set({1})},
      {"Tile", lower_tile, kEvaluates, port_set({1})},
      {"Slice", lower_slice, kEvaluates, port_set({1, 2, 3, 4})},
      {"Split", lower_split, kEvaluates | kManyOutputs, port_set({1})},
      {"Concat", lower_concat, kEvaluates},
      {"Pad", lower_pad, kEvaluates, port_set({1, 3})},
      {"DepthToSpace", lower_depth_to_space, kEvaluates},
      {"SpaceToDepth", lower_space_to_depth, kEvaluates},
  };
}

}  // namespace ssmrt::module
