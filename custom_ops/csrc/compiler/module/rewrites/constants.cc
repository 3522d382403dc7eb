// Constant folding, and the search for layers.
#include "compiler/module/layer.h"
#include "compiler/module/rewrites.h"

namespace ssmrt::module {

// A buffer is freed with the last value that shows it, because dequantising a model's filters makes
// three copies of each.
void fold_constants(Graph& graph, const Rules& rules) {
  Builder build(graph.constants, INT64_MAX);
  build.must_know = true;
  std::vector<View> views(graph.values.size());
  std::map<int, int> showing;  // by buffer
  for (const Value& value : graph.values) ++showing[value.constant.buffer];
  const auto is_constant = [&](int input) { return input < 0 || graph.values[input].constant; };

  for (Node& node : graph.nodes) {
    const std::vector<int> inputs = node.inputs;
    if (!node.op || !(node.op->traits & kEvaluates) ||
        !std::all_of(inputs.begin(), inputs.end(), is_constant)) {
      continue;
    }
    lower_node(Site(graph, node, views, build, rules));
    const bool was_int8 = std::any_of(inputs.begin(), inputs.end(), [&](int input) {
      return input >= 0 && graph.values[input].was_int8;
    });
    for (int output : node.outputs) {
      if (output < 0) continue;
      Value& value = graph.values[output];
      value.constant = views[output];
      value.producer = -1;
      value.was_int8 = was_int8;
      ++showing[value.constant.buffer];
    }
    graph.remove(node);
    for (int input : inputs) {
      if (input < 0 || graph.values[input].is_output || !graph.values[input].readers.empty()) {
        continue;
      }
      const View unread = std::exchange(graph.values[input].constant, {});
      if (unread && --showing[unread.buffer] == 0) graph.constants.buffers[unread.buffer].host = {};
    }
  }
}

void find_layers(Graph& graph) {
  for (Node& node : graph.nodes) {
    if (!(node.layer = read_layer(graph, node))) continue;
    const Layer& layer = *node.layer;
    const bool is_linear = layer.kind == Layer::Kind::kLinear;
    std::vector<int> kept{node.inputs[is_linear && layer.channel_axis == -2]};
    if (is_linear && !layer.is_affine) kept.insert(kept.end(), {-1, node.inputs[2]});
    graph.set_inputs(node, std::move(kept));
  }
}

}  // namespace ssmrt::module
