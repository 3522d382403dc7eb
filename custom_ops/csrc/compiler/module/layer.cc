#include "compiler/module/layer.h"

#include "compiler/module/evaluate.h"
#include "compiler/module/rewrites.h"

namespace ssmrt::module {
namespace {

constexpr int64_t kMostStep = 1 << 24;  // keeps the arithmetic on positions far from overflow

void require_layer(bool holds, const Node& node, const char* otherwise) {
  if (!holds) throw InvalidArgument(node.type + " '" + node.name + "': " + otherwise);
}

// `weight` is (outputs, rows, columns, inputs / groups).
std::shared_ptr<Layer> make_layer(Layer::Kind kind, const View& weight, int64_t groups, DType type,
                                  bool is_quantized) {
  auto layer = std::make_shared<Layer>();
  layer->kind = kind;
  layer->filter.type = type;
  layer->filter.groups = groups;
  layer->filter.inputs = weight.shape[3] * groups;
  layer->filter.outputs = weight.shape[0];
  layer->filter.rows.taps = weight.shape[1];
  layer->filter.columns.taps = weight.shape[2];
  layer->filter.is_quantized = is_quantized;
  layer->parts = {{weight, {}, {}}};
  layer->widths = {weight.shape[0]};
  layer->channel_axis = -1;
  return layer;
}

void read_steps_and_bias(const Graph& graph, const Node& node, int64_t axes, Layer& layer) {
  for (const auto& [name, member] :
       {std::pair("strides", &Window::stride), std::pair("dilations", &Window::dilation)}) {
    Ints steps = node.integers(name);
    if (steps.empty()) steps.assign(axes, 1);
    const auto is_valid = [](int64_t step) { return step >= 1 && step <= kMostStep; };
    require_layer(static_cast<int64_t>(steps.size()) == axes &&
                      std::all_of(steps.begin(), steps.end(), is_valid),
                  node, "it needs a positive stride and dilation for each axis");
    layer.filter.rows.*member = axes == 2 ? steps[0] : 1;
    layer.filter.columns.*member = steps.back();
  }
  layer.rank = axes + 2;
  layer.channel_axis = node.integer("channels_last", 0) ? -1 : 1 - layer.rank;
  if (const View bias = graph.constant(node, 2)) {
    require_layer(bias.shape == layer.widths, node, "it needs one bias for each filter");
    layer.parts[0].bias = read_reals(graph.constants, bias);
  }
}

std::shared_ptr<Layer> read_conv(Graph& graph, const Node& node) {
  const View given = graph.constant(node, 1);
  require_layer(given && (given.rank() == 3 || given.rank() == 4) && given.elements() > 0, node,
                "its weights do not have the shape that the file declares");
  const int64_t axes = given.rank() - 2, groups = node.integer("group", 1);
  const Ints taps(given.shape.begin() + 2, given.shape.end());
  require_layer(node.integers("kernel_shape", taps) == taps, node,
                "kernel_shape is not that of its weights");
  require_layer(groups > 0 && given.shape[0] % groups == 0, node,
                "its groups do not divide its channels");
  View weight = axes == 1 ? given.with_axis(2) : given;
  const bool is_transposed = node.type == "ConvTranspose";
  if (is_transposed) {
    Builder build(graph.constants, INT64_MAX);
    build.must_know = true;
    const Ints& sizes = weight.shape;
    const View grouped =
        build.reshape(weight, {groups, sizes[0] / groups, sizes[1], sizes[2], sizes[3]});
    weight = build.reshape(grouped.permuted({0, 2, 1, 3, 4}),
                           {groups * sizes[1], sizes[0] / groups, sizes[2], sizes[3]});
  }
  const auto kind = is_transposed ? Layer::Kind::kTransposedConv : Layer::Kind::kConv;
  auto layer = make_layer(kind, weight.permuted({0, 2, 3, 1}), groups, given.type,
                          graph.input(node, 1).was_int8);
  read_steps_and_bias(graph, node, axes, *layer);
  return layer;
}

// The number of groups is that of x's channels, which only the file's declaration gives.
std::shared_ptr<Layer> read_depthwise(const Graph& graph, const Node& node) {
  const View weight = graph.constant(node, 1);
  const std::optional<Ints>& x = graph.input(node, 0).shape;
  if (!weight || !is_real(graph.input(node, 0).type) || (node.has(2) && !graph.constant(node, 2)) ||
      weight.elements() == 0 || (weight.rank() != 2 && weight.rank() != 3) || !x ||
      static_cast<int64_t>(x->size()) != weight.rank() + 1) {
    return nullptr;
  }
  const int64_t channels = node.integer("channels_last", 0) ? x->back() : (*x)[1];
  if (channels < 1 || weight.shape[0] % channels) return nullptr;
  const View filters = (weight.rank() == 2 ? weight.with_axis(1) : weight).with_axis(3);
  auto layer = make_layer(Layer::Kind::kConv, filters, channels, graph.input(node, 0).type, false);
  read_steps_and_bias(graph, node, weight.rank() - 1, *layer);
  layer->is_affine = node.text("activation", "none") == "none";
  return layer;
}

std::shared_ptr<Layer> read_linear(const Graph& graph, const Node& node) {
  const auto is_matrix = [&](size_t port) {
    const View weight = graph.constant(node, port);
    return weight && weight.rank() == 2 && weight.elements() > 0;
  };
  const bool is_gemm = node.type == "Gemm";
  const std::optional<Ints>& second = graph.input(node, 1).shape;
  const bool is_first = !is_gemm && !is_matrix(1) && is_matrix(0) && second && second->size() > 1;
  if (!is_matrix(1) && !is_first) return nullptr;
  View weight = graph.constant(node, !is_first);
  if (!is_first && !node.integer("transB", 0)) weight = weight.permuted({1, 0});
  auto layer = linear_layer(weight, weight.type, graph.input(node, !is_first).was_int8);
  if (is_first) layer->channel_axis = -2;
  if (!is_gemm) return layer;

  layer->rank = 2;
  Layer::Part& part = layer->parts[0];
  if (const float alpha = node.real("alpha", 1); alpha != 1) {
    part.scale.assign(layer->widths[0], alpha);
  }
  const View c = graph.constant(node, 2);
  if (c && c.rank() <= 2 && c.with_rank(2).shape[0] == 1) {
    part.bias = read_reals(graph.constants, c.broadcast({1, layer->widths[0]}));
    for (double& bias : part.bias) bias *= node.real("beta", 1);
  } else {
    layer->is_affine = !node.has(2);
  }
  return layer;
}

// In fp32, with the scales multiplied in.
View dense_weights(const Program& constants, const Layer& layer, Builder& build) {
  Ints shape = layer.parts[0].weight.shape;
  shape[0] = layer.filter.outputs;
  const View all = build.known(DType::kFloat32, shape);
  int64_t first = 0;
  for (const Layer::Part& part : layer.parts) {
    const int64_t width = part.weight.shape[0];
    ElementwiseStep step{{part.weight}, all.sliced(0, first, width), {}};
    step.inputs[0].buffer = static_cast<int>(build.program.buffers.size());
    build.program.buffers.push_back(constants[part.weight]);
    if (!part.scale.empty()) {
      const View scale = build.constant(DType::kFloat32, {width, 1, 1, 1}, part.scale);
      step.inputs.push_back(scale.broadcast(part.weight.shape));
      step.instructions.push_back(with_input(Opcode::kMultiply, 1));
    }
    build.add(std::move(step));
    first += width;
  }
  return all;
}

// Output q * stride + r of a transposed convolution is the sum of x[q - t] * w[t * stride + r]. The
// new filters are ordered by group, row phase, column phase and output.
View phase_weights(View weight, Filter& filter, Builder& build) {
  const Window rows = phase_window(filter.rows), columns = phase_window(filter.columns);
  const int64_t down = filter.rows.stride, across = filter.columns.stride;
  for (const auto& [axis, taps] : {std::pair(1, rows.taps * down), {2, columns.taps * across}}) {
    Ints rest = weight.shape;
    rest[axis] = taps - rest[axis];
    weight = build.concat({weight, build.filled(weight.type, rest, 0)}, axis);
  }
  const View split =
      build.reshape(weight, {filter.groups, filter.outputs / filter.groups, rows.taps, down,
                             columns.taps, across, weight.shape[3]});
  filter.outputs *= down * across;
  filter.rows = rows;
  filter.columns = columns;
  return build.contiguous(split.flipped(2).flipped(4).permuted({0, 3, 5, 1, 2, 4, 6}));
}

// Empty if the layer has none.
std::vector<float> dense_bias(const Layer& layer, int64_t phases) {
  const auto has_bias = [](const Layer::Part& part) { return !part.bias.empty(); };
  if (std::none_of(layer.parts.begin(), layer.parts.end(), has_bias)) return {};
  std::vector<float> bias, repeated;
  for (const Layer::Part& part : layer.parts) {
    bias.insert(bias.end(), part.bias.begin(), part.bias.end());
    if (!has_bias(part)) bias.resize(bias.size() + part.weight.shape[0]);
  }
  const int64_t group = layer.filter.outputs / layer.filter.groups;
  for (auto first = bias.begin(); first != bias.end(); first += group) {
    for (int64_t phase = 0; phase < phases; ++phase) {
      repeated.insert(repeated.end(), first, first + group);
    }
  }
  return repeated;
}

std::shared_ptr<const PackedLayer> pack_layer(const Program& constants, const Layer& layer,
                                              const Target& target) {
  Program scratch;
  Builder build(scratch, INT64_MAX);
  build.must_know = true;
  Filter filter = layer.filter;
  View weight = dense_weights(constants, layer, build);
  if (layer.kind == Layer::Kind::kTransposedConv) weight = phase_weights(weight, filter, build);
  PackedLayer packed{filter, {}, {}, layer.input_norm};
  float* const values = reinterpret_cast<float*>(scratch[weight].host.get()) + weight.offset;
  std::vector<float> bias = dense_bias(layer, filter.outputs / layer.filter.outputs);
  if (layer.input_norm.is_present) fold_input_norm(layer, values, bias);
  filter.weight = values;
  const std::vector<char> bytes = target.pack(filter);
  packed.weights = target.upload(bytes.data(), bytes.size());
  if (!bias.empty()) packed.bias = target.upload(bias.data(), bias.size() * sizeof(float));
  return std::make_shared<PackedLayer>(std::move(packed));
}

bool have_equal_weights(const Layer& a, const Layer& b) {
  const auto geometry = [](const Layer& layer) {
    const Filter& f = layer.filter;
    return std::tuple(layer.kind, f.type, f.groups, f.rows.stride, f.rows.dilation,
                      f.columns.stride, f.columns.dilation, layer.input_norm.is_present,
                      layer.input_norm.subtracts_mean, layer.input_norm.eps, layer.input_weight,
                      layer.input_bias);
  };
  const auto equal = [](const Layer::Part& x, const Layer::Part& y) {
    return x.weight == y.weight && x.scale == y.scale && x.bias == y.bias;
  };
  return geometry(a) == geometry(b) &&
         std::equal(a.parts.begin(), a.parts.end(), b.parts.begin(), b.parts.end(), equal);
}

}  // namespace

Window phase_window(const Window& transposed) {
  Window window;
  window.taps = (transposed.taps + transposed.stride - 1) / transposed.stride;
  window.dilation = transposed.dilation;
  return window;
}

std::shared_ptr<Layer> linear_layer(const View& weight, DType type, bool is_quantized) {
  return make_layer(Layer::Kind::kLinear, weight.with_axis(1).with_axis(1), 1, type, is_quantized);
}

std::shared_ptr<Layer> read_layer(Graph& graph, const Node& node) {
  if (!node.op || !node.has(1)) return nullptr;
  if (node.type == "Conv" || node.type == "ConvTranspose") return read_conv(graph, node);
  if (node.type == "DepthwiseConv") return read_depthwise(graph, node);
  return node.type == "MatMul" || node.type == "Gemm" ? read_linear(graph, node) : nullptr;
}

void pack_layers(Graph& graph, const Target& target) {
  std::multimap<int, const Layer*> by_buffer;
  for (Node& node : graph.nodes) {
    if (!node.layer) continue;
    Layer& layer = *node.layer;
    const int buffer = layer.parts[0].weight.buffer;
    for (auto [other, end] = by_buffer.equal_range(buffer); other != end; ++other) {
      if (have_equal_weights(layer, *other->second)) layer.packed = other->second->packed;
    }
    if (layer.packed) continue;
    layer.packed = pack_layer(graph.constants, layer, target);
    by_buffer.emplace(buffer, &layer);
  }
  for (Node& node : graph.nodes) {
    if (node.layer) node.layer->parts.clear();
  }
}

}  // namespace ssmrt::module
