// The rule "siblings": linear layers on one input, such as q, k and v, become one GEMM.
#include "compiler/module/layer.h"
#include "compiler/module/lowering/functions.h"
#include "compiler/module/rewrites.h"

namespace ssmrt::module {
namespace {

// A part of a joined layer has no epilogue of its own, so a layer that would have one stays apart.
// Each part must start on 16 bytes, as the fastest kernels need of their inputs.
bool may_be_sibling(Graph& graph, const Node& node) {
  const Layer* layer = node.layer.get();
  if (!layer || layer->kind != Layer::Kind::kLinear || !layer->is_affine ||
      layer->filter.outputs % 8 || node.integer("transA", 0)) {
    return false;
  }
  const Node* next = graph.only_reader(node.outputs[0]);
  while (next && next->type == "Folded") next = graph.only_reader(next->outputs[0]);
  return !next || (function_of(graph, *next) == Function::kNone && next->type != "Add");
}

}  // namespace

bool join_siblings(Graph& graph, Node& node) {
  if (!may_be_sibling(graph, node)) return false;
  Layer& layer = *node.layer;
  const auto likeness = [](const Layer& own) {
    return std::tuple(own.filter.inputs, own.filter.is_quantized, own.channel_axis, own.rank);
  };
  for (int reader : graph.input(node, 0).readers) {
    Node& other = graph.nodes[reader];
    if (&other <= &node || !may_be_sibling(graph, other) || other.outputs.size() != 1 ||
        likeness(*other.layer) != likeness(layer)) {
      continue;
    }
    layer.parts.push_back(std::move(other.layer->parts[0]));
    layer.widths.push_back(other.layer->widths[0]);
    layer.filter.outputs += layer.widths.back();
    node.outputs.push_back(other.outputs[0]);
    graph.values[other.outputs[0]].producer = static_cast<int>(&node - graph.nodes.data());
    graph.remove(other);
    return true;
  }
  return false;
}

}  // namespace ssmrt::module
