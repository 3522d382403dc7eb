// The rule "spelled_norms": a layer norm or an RMS norm that is spelled out in means, squares and
// roots becomes one node, which then takes in the constant scale and shift after it.
#include "compiler/module/evaluate.h"
#include "compiler/module/rewrites.h"

namespace ssmrt::module {
namespace {

class NormMatcher {
 public:
  explicit NormMatcher(const Graph& graph) : graph_(graph) {}

  int x = -1;
  Ints axes;
  double eps = 0;
  bool subtracts_mean = false;

  // Whether the node is d / sqrt(mean(d^2) + eps), where d is x or x - mean(x).
  bool match(const Node& node) {
    if (node.type == "Div") return match(node.inputs[0], node.inputs[1]);
    return node.type == "Mul" && (match(node.inputs[0], inverse_of(node.inputs[1])) ||
                                  match(node.inputs[1], inverse_of(node.inputs[0])));
  }

 private:
  // A scalar with axes could add to the rank of the result.
  std::optional<double> number(int value) const {
    return graph_.values[value].constant.rank() <= 1 ? graph_.scalar(value) : std::nullopt;
  }

  int inverse_of(int value) const {
    if (const Node* node = graph_.producer(value, "Reciprocal")) return node->inputs[0];
    const Node* node = graph_.producer(value, "Div");
    return node && number(node->inputs[0]) == 1.0 ? node->inputs[1] : -1;
  }

  int root_of_square(int value) const {
    if (const Node* node = graph_.producer(value, "Mul")) {
      return node->inputs[0] == node->inputs[1] ? node->inputs[0] : -1;
    }
    const Node* node = graph_.producer(value, "Pow");
    return node && number(node->inputs[1]) == 2.0 ? node->inputs[0] : -1;
  }

  // What `value` is the mean of, or -1. `over` receives the axes.
  int averaged(int value, Ints& over) const {
    const Node* node = graph_.producer(value, "ReduceMean");
    if (!node || !node->integer("keepdims", 1)) return -1;
    const View given = graph_.constant(*node, 1);
    over = given ? read_integers(graph_.constants, given) : node->integers("axes");
    return over.empty() ? -1 : node->inputs[0];
  }

  // The u of value = u - mean(u), or -1.
  int uncentred(int value) const {
    const Node* node = graph_.producer(value, "Sub");
    Ints over;
    const bool is_centred = node && averaged(node->inputs[1], over) == node->inputs[0];
    return is_centred && over == axes ? node->inputs[0] : -1;
  }

  bool match(int deviation, int divisor) {
    const Node* root = graph_.producer(divisor, "Sqrt");
    const Node* sum = root ? graph_.producer(root->inputs[0], "Add") : nullptr;
    if (!sum) return false;
    const size_t side = number(sum->inputs[0]).has_value();
    const std::optional<double> small = number(sum->inputs[1 - side]);
    const int squared = root_of_square(averaged(sum->inputs[side], axes));
    if (!small || squared < 0) return false;
    eps = *small;
    x = uncentred(deviation);
    subtracts_mean = x >= 0 && x == uncentred(squared);
    if (!subtracts_mean) x = deviation;
    return subtracts_mean || squared == deviation;
  }

  const Graph& graph_;
};

// The inputs of a Norm are x, a scale and a shift.
bool take_constant_after(Graph& graph, Node& norm) {
  Node* const next = graph.only_reader(norm.outputs[0]);
  if (!next || (next->type != "Mul" && next->type != "Add")) return false;
  const size_t port = next->type == "Mul" ? 1 : 2;
  const int other = next->inputs[next->inputs[0] == norm.outputs[0]];
  if (!graph.values[other].constant || norm.has(port) || norm.has(2)) return false;
  std::vector<int> inputs = norm.inputs;
  inputs[port] = other;
  graph.set_inputs(norm, std::move(inputs));
  norm.outputs = next->outputs;
  graph.values[norm.outputs[0]].producer = static_cast<int>(&norm - graph.nodes.data());
  graph.remove(*next);
  return true;
}

}  // namespace

bool join_norm(Graph& graph, Node& node) {
  NormMatcher matcher(graph);
  if (node.outputs.size() != 1 || node.outputs[0] < 0 ||
      !is_real(graph.values[node.outputs[0]].type) || !matcher.match(node)) {
    return false;
  }
  graph.replace(node, kOwnDomain, "Norm", {matcher.x, -1, -1});
  node.attributes = {{"axes", matcher.axes},
                     {"epsilon", static_cast<float>(matcher.eps)},
                     {"subtracts_mean", int64_t{matcher.subtracts_mean}}};
  while (take_constant_after(graph, node)) continue;
  return true;
}

}  // namespace ssmrt::module
