// Resize, one axis at a time. The host works out which inputs each output weighs, and the device
// sums them. The arithmetic on positions is in fp32, as onnxruntime's is.
#include <cmath>

#include "compiler/module/operators.h"

namespace ssmrt::module {
namespace {

struct ResizedAxis {
  int64_t input, output;
  float scale;
};

float source_position(const std::string& mode, const ResizedAxis& axis, int64_t index) {
  const float at = index, inputs = axis.input, outputs = axis.output;
  if (mode == "asymmetric") return at / axis.scale;
  if (mode == "align_corners") return outputs > 1 ? at * (inputs - 1) / (outputs - 1) : 0;
  if (mode == "pytorch_half_pixel" && outputs <= 1) return 0;
  return (at + 0.5f) / axis.scale - 0.5f;
}

int64_t nearest_index(const std::string& mode, float position) {
  if (mode == "floor") return static_cast<int64_t>(std::floor(position));
  if (mode == "ceil") return static_cast<int64_t>(std::ceil(position));
  const float below = std::floor(position);
  const bool is_half = std::abs(position - below - 0.5f) <= 1e-6f;  // as onnxruntime allows
  return static_cast<int64_t>(is_half ? below + (mode == "round_prefer_ceil")
                                      : std::round(position));
}

// Keys' cubic, at a distance from its centre.
double cubic_weight(double distance, double a) {
  const double d = std::abs(distance);
  return d <= 1 ? ((a + 2) * d - (a + 3)) * d * d + 1 : ((a * d - 5 * a) * d + 8 * a) * d - 4 * a;
}

// The indices are those of an enlargement by a whole factor.
bool repeats_evenly(const Ints& indices, int64_t size) {
  const int64_t factor = indices.size() / size;
  for (int64_t at = 0; factor && at < static_cast<int64_t>(indices.size()); ++at) {
    if (indices[at] != at / factor) return false;
  }
  return factor > 0;
}

// Each output along the axis is a weighted sum of `taps` inputs.
View weigh(const Site& in, const View& x, int64_t axis, int64_t taps, const Ints& indices,
           const std::vector<double>& weights) {
  Builder& build = in.build;
  in.require(x.shape[axis] < INT32_MAX, "its input is too large");
  const AlongAxes from = build.along(x, {axis});
  Ints shape = x.shape, sizes = from.view.shape;
  const Ints table{shape[axis] = sizes[1] = indices.size() / taps, taps};
  const View y = build.temporary(x.type, shape, from.order());
  build.add(InterpolateStep{from.view, y.permuted(from.order()).reshaped(sizes).value(),
                            build.constant(DType::kInt32, table, indices),
                            build.constant(DType::kFloat32, table, weights)});
  return y;
}

View interpolate(const Site& in, const View& x, int64_t axis, const std::vector<float>& positions) {
  const bool is_cubic = in.node.text("mode", "nearest") == "cubic";
  const double a = in.node.real("cubic_coeff_a", -0.75f);
  Ints indices;
  std::vector<double> weights;
  for (const float position : positions) {
    for (int64_t tap = -is_cubic; tap <= 1 + is_cubic; ++tap) {
      const int64_t index = static_cast<int64_t>(std::floor(position)) + tap;
      const double distance = static_cast<double>(position) - index;
      indices.push_back(std::clamp<int64_t>(index, 0, x.shape[axis] - 1));
      weights.push_back(is_cubic ? cubic_weight(distance, a) : 1 - std::abs(distance));
    }
  }
  return weigh(in, x, axis, is_cubic ? 4 : 2, indices, weights);
}

std::vector<ResizedAxis> resized_axes(const Site& in) {
  const Ints& shape = in[0].shape;
  std::vector<ResizedAxis> all;
  for (int64_t size : shape) all.push_back({size, size, 1});
  const Ints axes = in.axes(in.node.integers("axes", iota(shape.size())), shape.size());
  const bool has_sizes = in.node.has(3) && in[3].elements() > 0;
  const std::vector<double> given = in.reals(has_sizes ? 3 : 2);
  in.require(given.size() == axes.size(), "it needs a scale or a size for each axis");
  for (size_t at = 0; at < axes.size(); ++at) {
    ResizedAxis& axis = all[axes[at]];
    const float inputs = axis.input, value = given[at];
    const double outputs = has_sizes ? given[at] : value * inputs;
    in.require((has_sizes || value > 0) && outputs >= 0 && outputs < INT32_MAX &&
                   (axis.input > 0 || outputs == 0),
               "a scale or a size is out of range");
    axis.output = static_cast<int64_t>(outputs);
    axis.scale = !has_sizes ? value : axis.input ? value / inputs : 1;
  }
  return all;
}

void lower_resize(const Site& in) {
  const std::vector<ResizedAxis> axes = resized_axes(in);
  const std::string mapping = in.node.text("coordinate_transformation_mode", "half_pixel");
  const std::string rounding = in.node.text("nearest_mode", "round_prefer_floor");
  Ints shape;
  for (const ResizedAxis& axis : axes) shape.push_back(axis.output);
  if (count_of(shape) == 0) return in.define(in.build.known(in[0].type, shape));
  if (shape == in[0].shape) return in.define(in[0]);

  // Axes that only repeat are gathered in `factors`, and all enlarged by one copy.
  View y = in[0];
  Ints factors(shape.size(), 1);
  for (int64_t at = y.rank() - 1; at >= 0; --at) {
    const ResizedAxis& axis = axes[at];
    if (axis.scale == 1) continue;
    std::vector<float> positions(axis.output);
    for (int64_t index = 0; index < axis.output; ++index) {
      positions[index] = source_position(mapping, axis, index);
    }
    if (in.node.text("mode", "nearest") != "nearest") {
      y = interpolate(in, y, at, positions);
      continue;
    }
    Ints indices;
    for (const float position : positions) {
      indices.push_back(std::clamp<int64_t>(nearest_index(rounding, position), 0, axis.input - 1));
    }
    if (y.strides[at] == 1) {  // copies of single elements would be slower
      y = weigh(in, y, at, 1, indices, std::vector<double>(indices.size(), 1));
    } else if (repeats_evenly(indices, axis.input)) {
      factors[at] = axis.output / axis.input;
    } else {
      y = in.build.gather(y, at, indices);
    }
  }
  for (int64_t at = y.rank() - 1; at >= 0; --at) y = y.with_axis(at + 1, factors[at]);
  in.define(in.build.reshape(y, shape));
}

const char* resize_declines(const Query& in) {
  const auto is_among = [&](const char* name, std::initializer_list<const char*> choices) {
    return std::count(choices.begin(), choices.end(), in.node.text(name, *choices.begin())) > 0;
  };
  if (in.node.version < 11) return "the compiler does not have this version of the op";
  if (in.node.integer("antialias", 0)) return "it is antialiased";
  const bool is_plain =
      is_among("mode", {"nearest", "linear", "cubic"}) &&
      is_among("coordinate_transformation_mode",
               {"half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"}) &&
      is_among("nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"}) &&
      is_among("keep_aspect_ratio_policy", {"stretch"}) && !in.node.integer("exclude_outside", 0);
  return is_plain ? nullptr : "the compiler does not have its way of sampling";
}

}  // namespace

Operators resize_operators() {
  return {{"Resize", lower_resize, kRealsOnly, port_set({2, 3}), resize_declines}};
}

}  // namespace ssmrt::module
