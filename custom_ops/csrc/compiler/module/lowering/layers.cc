#include "compiler/module/lowering/layers.h"

#include "compiler/module/layer.h"
#include "compiler/module/lowering/windows.h"

namespace ssmrt::module {
namespace {

void require_channels(int64_t given, int64_t expected) {
  if (given == expected) return;
  throw InvalidArgument("its input has " + std::to_string(given) + " channels, but its weights " +
                        "take " + std::to_string(expected));
}

// x and the result are (batch, rows, columns, channels).
View convolve(const Site& in, const View& x, const Window& rows, const Window& columns,
              Function function = Function::kNone) {
  const std::shared_ptr<const PackedLayer>& layer = in.node.layer->packed;
  require_channels(x.shape[3], layer->filter.inputs);
  in.require(x.type == layer->filter.type, "its input and its weights differ in type");
  const bool reads_as_it_lies =
      is_stem(layer->filter) && in.build.program[x].place == Place::kInput && x.runs_forwards();
  ConvStep step;
  step.layer = layer;
  step.rows = rows;
  step.columns = columns;
  step.x = reads_as_it_lies ? x : in.build.with_contiguous_rows(x);
  step.function = function;
  const View y = step.y =
      in.build.temporary(x.type, {x.shape[0], rows.output, columns.output, layer->filter.outputs});
  in.build.add(std::move(step));
  return y;
}

// Siblings that were joined each get their part of the channels.
void define_parts(const Site& in, const View& y) {
  const Layer& layer = *in.node.layer;
  int64_t first = 0;
  for (size_t part = 0; part < layer.widths.size(); first += layer.widths[part++]) {
    in.define(y.sliced(y.rank() + layer.channel_axis, first, layer.widths[part]), part);
  }
}

// If the input is zeros around another image, this is that image, and `margins` has its padding.
View without_zero_padding(const Site& in, bool channels_last, Padding (&margins)[2]) {
  const std::optional<Site> pad = in.producer(0, "Pad");
  if (!pad || !in.rules.allow("pads") || pad->node.text("mode", "constant") != "constant" ||
      pad->node.has(3) || (*pad)[0].elements() == 0 ||
      (pad->node.has(2) ? in.build.scalar((*pad)[2]) : pad->node.real("value", 0)) != 0.0) {
    return in[0];
  }
  const Ints pads = pad->integers(1, "pads");
  const int64_t rank = in[0].rank(), channels = channels_last ? rank - 1 : 1;
  if (pads[0] || pads[rank] || pads[channels] || pads[rank + channels] ||
      *std::min_element(pads.begin(), pads.end()) < 0) {
    return in[0];
  }
  for (int64_t axis = 0; axis < rank - 2; ++axis) {
    const int64_t at = axis + (channels_last ? 1 : 2);
    margins[axis + 4 - rank] = {pads[at], pads[rank + at]};
  }
  in.rules.count("pads");
  return (*pad)[0];
}

void lower_conv(const Site& in) { lower_convolution(in, Function::kNone); }

// The phases of each position are interleaved afterwards, and the pads cut off.
void lower_conv_transpose(const Site& in) {
  const Layer& layer = *in.node.layer;
  in.require(in[0].rank() == layer.rank, "its input has the wrong number of axes");
  const int64_t axes = layer.rank - 2, groups = layer.filter.groups;
  const Ints extra = in.node.integers("output_padding", Ints(axes, 0));
  in.require(static_cast<int64_t>(extra.size()) == axes,
             "it needs an output_padding for each axis");
  const View x = as_image(in[0]);
  const Window given[] = {layer.filter.rows, layer.filter.columns};
  Window windows[2];
  int64_t firsts[2] = {0, 0}, sizes[2] = {1, 1};
  for (int64_t at = 2 - axes; at < 2; ++at) {
    const int64_t axis = at + axes - 2, stride = given[at].stride;
    const Padding crop = padding_of(in, axis, axes, given[at]);
    Window& window = windows[at] = phase_window(given[at]);
    window.input = x.shape[1 + at];
    in.require(window.input > 0 && window.input <= kMostWindowSize && extra[axis] >= 0 &&
                   extra[axis] <= kMostWindowSize,
               "its sizes are out of range");
    sizes[at] = (window.input - 1) * stride + (given[at].taps - 1) * given[at].dilation + 1 +
                extra[axis] - crop.before - crop.after;
    in.require(sizes[at] > 0, "its pads leave nothing of its output");
    const int64_t reach = (window.taps - 1) * window.dilation;
    const int64_t skipped = std::min(crop.before / stride, reach);
    window.pad = reach - skipped;
    firsts[at] = crop.before - skipped * stride;
    window.output = (firsts[at] + sizes[at] + stride - 1) / stride;
  }
  const int64_t batch = x.shape[0], rows = windows[0].output, columns = windows[1].output;
  const int64_t down = given[0].stride, across = given[1].stride, outputs = layer.filter.outputs;
  const View phases =
      in.build.reshape(convolve(in, x, windows[0], windows[1]),
                       {batch, rows, columns, groups, down, across, outputs / groups});
  const View y = in.build.reshape(phases.permuted({0, 1, 4, 2, 5, 3, 6}),
                                  {batch, rows * down, columns * across, outputs});
  in.define(
      from_image(y.sliced(1, firsts[0], sizes[0]).sliced(2, firsts[1], sizes[1]), layer.rank));
}

const char* conv_declines(const Query& in) {
  if (!in.is_constant(1) || (in.node.has(2) && !in.is_constant(2))) {
    return "its weights are not constant";
  }
  const std::optional<Ints>& shape = in[1].shape;
  if (!shape || (shape->size() != 3 && shape->size() != 4)) return "it is not over one axis or two";
  return std::count(shape->begin(), shape->end(), 0) ? "it has no weights" : nullptr;
}

const char* conv_transpose_declines(const Query& in) {
  if (in.node.has("output_shape") || in.node.text("auto_pad", "NOTSET").rfind("SAME", 0) == 0) {
    return "it derives its pads from the size of its output";
  }
  const Ints strides = in.node.integers("strides"), dilations = in.node.integers("dilations");
  for (size_t axis = 0; axis < std::min(strides.size(), dilations.size()); ++axis) {
    if (strides[axis] > 1 && dilations[axis] > 1) return "it has both a stride and a dilation";
  }
  return conv_declines(in);
}

// x has its channels last. Its other axes become the image's if they cannot be joined into one.
View apply_linear(const Site& in, const View& given) {
  const Filter& filter = in.node.layer->filter;
  require_channels(given.shape.back(), filter.inputs);
  const int64_t tokens = given.elements() / filter.inputs;
  const Ints flat{1, 1, tokens, filter.inputs};
  View x = in.build.with_contiguous_rows(given);
  if (auto row = x.reshaped(flat)) {
    x = *row;
  } else {
    x = x.rank() <= 4 ? x.with_rank(4) : in.build.contiguous(x).reshaped(flat).value();
  }
  const View y = convolve(in, x, {x.shape[1], x.shape[1]}, {x.shape[2], x.shape[2]});
  Ints shape = given.shape;
  shape.back() = filter.outputs;
  return y.reshaped(shape).value();
}

void lower_matmul(const Site& in) {
  if (const Layer* layer = in.node.layer.get()) {
    const View& x = in[0];
    in.require(x.rank() >= -layer->channel_axis, "its input has too few axes");
    Ints axes = iota(x.rank());
    std::swap(axes.back(), axes.end()[layer->channel_axis]);
    return define_parts(in, apply_linear(in, x.permuted(axes)).permuted(axes));
  }
  if (const auto y = lower_attention(in)) return in.define(*y);
  const View &a = in[0], &b = in[1];
  in.require(a.rank() > 0 && b.rank() > 0, "its inputs must have an axis");
  View y = multiply(in.build, a.with_rank(2), b.rank() == 1 ? b.with_axis(1) : b, 1);
  if (a.rank() == 1) y = y.without_axis(y.rank() - 2);
  in.define(b.rank() == 1 ? y.without_axis(y.rank() - 1) : y);
}

void lower_gemm(const Site& in) {
  const auto matrix = [&](size_t port, const char* transposes) {
    in.require(in[port].rank() == 2, "its inputs must be matrices");
    return in.node.integer(transposes, 0) ? in[port].permuted({1, 0}) : in[port];
  };
  const View a = matrix(0, "transA");
  View y = in.node.layer ? apply_linear(in, a)
                         : multiply(in.build, a, matrix(1, "transB"), in.node.real("alpha", 1));
  if (const float beta = in.node.real("beta", 1); in.node.has(2) && beta != 0) {
    const View c =
        beta == 1 ? in[2] : in.build.apply(in[2], {with_constant(Opcode::kMultiply, beta)});
    y = in.build.binary(Opcode::kAdd, y, c.broadcast(y.shape));
  }
  in.node.layer ? define_parts(in, y) : in.define(y);
}

}  // namespace

View multiply(Builder& build, const View& a, const View& b, float scale) {
  const int64_t m = a.shape.end()[-2], k = a.shape.back(), n = b.shape.back();
  if (b.shape.end()[-2] != k) {
    throw InvalidArgument("the shapes " + text_of(a.shape) + " and " + text_of(b.shape) +
                          " cannot be multiplied");
  }
  const Ints batch = broadcast_shape(Ints(a.shape.begin(), a.shape.end() - 2),
                                     Ints(b.shape.begin(), b.shape.end() - 2));
  const Ints shape = joined(batch, {m, n});
  if (k == 0 || count_of(shape) == 0) return build.filled(a.type, shape, 0);
  const int64_t inner = batch.empty() ? 1 : batch.back(), outer = count_of(batch) / inner;
  const auto batched = [&](const View& x, int64_t rows, int64_t columns) {
    const View forwards = x.runs_forwards() ? x : build.copied(x, x.order());
    return build.reshape(forwards.broadcast(joined(batch, {rows, columns})),
                         {outer, inner, rows, columns});
  };
  const View y = build.temporary(a.type, {outer, inner, m, n});
  build.add(BatchedGemmStep{batched(a, m, k), batched(b, k, n), y, scale});
  return y.reshaped(shape).value();
}

void lower_convolution(const Site& in, Function function) {
  const Layer& layer = *in.node.layer;
  in.require(in[0].rank() == layer.rank, "its input has the wrong number of axes");
  const bool channels_last = layer.channel_axis == -1;
  const int64_t axes = layer.rank - 2;
  const View padded = as_image(in[0], channels_last);
  Padding margins[2];
  const View x = as_image(without_zero_padding(in, channels_last, margins), channels_last);
  Window windows[] = {layer.filter.rows, layer.filter.columns};
  for (int64_t at = 2 - axes; at < 2; ++at) {
    windows[at].input = padded.shape[1 + at];
    const Padding own = padding_of(in, at + axes - 2, axes, windows[at]);
    windows[at].input = x.shape[1 + at];
    windows[at] =
        slide(windows[at], {own.before + margins[at].before, own.after + margins[at].after});
  }
  // Where there is only padding, one pixel of zeros stands in for the input.
  const bool is_blank = x.shape[1] == 0 || x.shape[2] == 0;
  for (Window& window : windows) window.input = is_blank ? 1 : window.input;
  const View source = is_blank ? in.build.filled(x.type, {x.shape[0], 1, 1, x.shape[3]}, 0) : x;
  const View y = convolve(in, source, windows[0], windows[1], function);
  define_parts(in, from_image(y, layer.rank, channels_last));
}

Operators layer_operators() {
  constexpr unsigned kTraits = kRealsOnly | kIsHeavy;
  return {
      {"Conv", lower_conv, kTraits, 0, conv_declines},
      {"ConvTranspose", lower_conv_transpose, kTraits, 0, conv_transpose_declines},
      {"MatMul", lower_matmul, kTraits},
      {"Gemm", lower_gemm, kTraits},
  };
}

}  // namespace ssmrt::module
