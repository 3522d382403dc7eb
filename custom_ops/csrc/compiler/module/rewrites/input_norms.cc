// The rule "input_norms": on a GPU, a layer norm that only one linear layer reads is folded into
// that layer. Its kernel finds each token's variance as the token passes through the GEMM.
#include <cmath>

#include "compiler/module/evaluate.h"
#include "compiler/module/layer.h"
#include "compiler/module/rewrites.h"

namespace ssmrt::module {
namespace {

// To fp16 or bf16, by adding and subtracting a number so large that the surplus bits drop out.
float rounded(double value, DType type) {
  const bool is_half = type == DType::kFloat16;
  const int exponent = std::max(std::ilogb(value), is_half ? -14 : -126);
  const double large = std::ldexp(1.5, std::min(exponent, 128) + 52 - (is_half ? 10 : 7));
  return value + large - large;
}

}  // namespace

bool fold_input_norm(Graph& graph, Node& node) {
  const bool subtracts_mean = node.type == "LayerNormalization";
  if ((!subtracts_mean && node.type != "RMSNormalization") || node.outputs.size() != 1)
    return false;
  const Value& x = graph.input(node, 0);
  const int64_t axis = node.integer("axis", -1);
  if (axis != -1 && (!x.shape || axis + 1 != static_cast<int64_t>(x.shape->size()))) return false;

  Node* reader = graph.only_reader(node.outputs[0]);
  Layer* layer = reader ? reader->layer.get() : nullptr;
  if (!layer || layer->kind != Layer::Kind::kLinear || layer->channel_axis != -1 ||
      reader->integer("transA", 0) || layer->input_norm.is_present) {
    return false;
  }
  // In fp32, a variance that is found in one pass would cost accuracy.
  const Filter& filter = layer->filter;
  if (filter.type != x.type || size_of(x.type) != 2 || filter.inputs % 8) return false;

  std::vector<double> parameters[2];
  for (size_t port = 1; port <= 2; ++port) {
    if (!node.has(port)) continue;
    const View given = graph.constant(node, port);
    if (!given || given.shape != Ints{filter.inputs}) return false;
    parameters[port - 1] = read_reals(graph.constants, given);
  }
  // The scaled weights must stay within fp16's range.
  const auto is_large = [](double weight) { return !(std::abs(weight) < 1e2); };
  if (std::any_of(parameters[0].begin(), parameters[0].end(), is_large)) return false;

  std::vector<int> inputs = reader->inputs;
  const auto port = std::find(inputs.begin(), inputs.end(), node.outputs[0]);
  if (port != inputs.begin()) return false;
  *port = node.inputs[0];
  layer->input_norm = {true, subtracts_mean, node.real("epsilon", 1e-5f)};
  layer->input_weight = std::move(parameters[0]);
  layer->input_bias = std::move(parameters[1]);
  graph.set_inputs(*reader, std::move(inputs));
  graph.remove(node);
  return true;
}

void fold_input_norm(const Layer& layer, float* weights, std::vector<float>& bias) {
  const int64_t inputs = layer.filter.inputs;
  if (!layer.input_bias.empty()) bias.resize(layer.filter.outputs);
  for (int64_t output = 0; output < layer.filter.outputs; ++output, weights += inputs) {
    double shift = 0, sum = 0;
    for (int64_t at = 0; at < inputs; ++at) {
      if (!layer.input_bias.empty()) shift += weights[at] * layer.input_bias[at];
      if (!layer.input_weight.empty()) weights[at] *= layer.input_weight[at];
      sum += weights[at];
    }
    if (!layer.input_bias.empty()) bias[output] += shift;
    if (!layer.input_norm.subtracts_mean) continue;
    // They must still sum to zero once they are rounded, or a token's mean would leak through. So
    // each passes its rounding error on, and the smallest, which rounds finest, takes the last.
    const double mean = sum / inputs;
    double error = 0;
    for (int64_t at = 0; at < inputs; ++at) {
      const double exact = weights[at] - mean + error;
      weights[at] = rounded(exact, layer.filter.type);
      error = exact - weights[at];
    }
    const auto is_smaller = [](float a, float b) { return std::abs(a) < std::abs(b); };
    *std::min_element(weights, weights + inputs, is_smaller) += error;
  }
}

}  // namespace ssmrt::module
