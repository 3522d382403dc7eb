#include "ops/depthwise_conv.h"

#include "core/binder.h"

namespace ssmrt {
namespace {

constexpr int64_t kMaxStep = 1 << 24;  // keeps the arithmetic on positions far from overflow

// Entry `index` of a list attribute that has `count` entries, or is empty and means `least`.
int64_t entry(const Binder& in, const char* name, size_t index, size_t count, int64_t least) {
  const auto& values = in.attribute<std::vector<int64_t>>(name);
  if (values.empty()) return least;
  in.require(values.size() == count, name, " must have ", count, " entries, but has ",
             values.size());
  in.require(values[index] >= least && values[index] <= kMaxStep, name, " must be from ", least,
             " to ", kMaxStep, ", but holds ", values[index]);
  return values[index];
}

DepthwiseConv::Axis bind_axis(const Binder& in, size_t axis, size_t axes, int64_t input,
                              int64_t taps) {
  const int64_t stride = entry(in, "strides", axis, axes, 1);
  const int64_t dilation = entry(in, "dilations", axis, axes, 1);
  const int64_t before = entry(in, "pads", axis, 2 * axes, 0);
  const int64_t padded = before + input + entry(in, "pads", axes + axis, 2 * axes, 0);
  const int64_t reach = (taps - 1) * dilation + 1;
  in.require(input > 0, "x must not be empty in space, but has shape ", in.shape("x"));
  in.require(reach <= padded, "the filter spans ", reach, " elements, but the padded input has ",
             padded);
  return {input, (padded - reach) / stride + 1, taps, stride, dilation, before};
}

}  // namespace

const Schema& DepthwiseConv::schema() {
  static const Schema kSchema = {
      "DepthwiseConv",
      {{"x", Holds::kActivations},
       {"weight", Holds::kFloat32},
       {"bias", Holds::kFloat32, Presence::kOptional}},
      {OutputPort::unplanned("y", Holds::kActivations)},
      {{"strides", std::vector<int64_t>()},
       {"dilations", std::vector<int64_t>()},
       {"pads", std::vector<int64_t>()},
       {"channels_last", int64_t{0}},
       {"activation", std::string("none")}},
  };
  return kSchema;
}

DepthwiseConv DepthwiseConv::bind(Binder& in) {
  DepthwiseConv op{};
  op.type = in.type();
  const size_t rank = in.shape("weight").rank();
  in.require(rank == 2 || rank == 3,
             "weight must be (channels, taps) or (channels, taps, taps), but is ",
             in.shape("weight"));
  const size_t axes = rank - 1;
  const Shape weight = in.last_sizes("weight", rank), x = in.shape("x", axes + 2);
  op.channels_last = in.flag("channels_last");
  op.activation = in.activation();
  op.batch = x[0];
  op.channels = x[op.channels_last ? axes + 1 : 1];
  in.require(op.channels > 0 && weight[0] % op.channels == 0, weight[0],
             " filters are not a multiple of ", op.channels, " channels");
  op.multiplier = weight[0] / op.channels;
  const int64_t* space = x.begin() + (op.channels_last ? 1 : 2);
  op.rows = axes == 2 ? bind_axis(in, 0, axes, space[0], weight[1]) : Axis{1, 1, 1, 1, 1, 0};
  op.columns = bind_axis(in, axes - 1, axes, space[axes - 1], weight[axes]);

  op.x = in.data<void>("x", x);
  op.weight = in.data<float>("weight", weight);
  op.bias = in.data<float>("bias", {weight[0]});

  const Shape outputs =
      axes == 2 ? Shape{op.rows.output, op.columns.output} : Shape{op.columns.output};
  const Shape filters{weight[0]};
  op.y = in.output(0, Shape{op.batch} + (op.channels_last ? outputs + filters : filters + outputs));
  return op;
}

Bucket DepthwiseConv::bucket() const {
  Bucket key(type);
  key.exact("channels", channels)
      .exact("multiplier", multiplier)
      .flag("channels_last", channels_last)
      .rounded("batch", batch);
  for (const auto& [name, axis] : {std::pair("rows", rows), std::pair("columns", columns)}) {
    key.rounded(name, axis.output)
        .exact("taps", axis.taps)
        .exact("stride", axis.stride)
        .exact("dilation", axis.dilation);
  }
  return key;
}

}  // namespace ssmrt
