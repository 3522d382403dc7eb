// The rule "functions": an activation that is spelled out, such as x * 0.5 * (1 + erf(x / sqrt 2)),
// becomes one node that a kernel's epilogue can take. Exporters order and group the factors in many
// ways, so products are compared as a coefficient and a list of factors.
#include <cmath>

#include "compiler/module/lowering/functions.h"
#include "compiler/module/rewrites.h"

namespace ssmrt::module {
namespace {

class FunctionMatcher {
 public:
  FunctionMatcher(const Graph& graph, DType type)
      : graph_(graph),
        tolerance_(type == DType::kFloat32   ? 1e-6
                   : type == DType::kFloat16 ? 1e-3
                                             : 8e-3) {}

  int x = -1;        // the function's input
  int64_t rank = 0;  // of the constants, which broadcasting gives the result

  Function match(int value) {
    const Product all = product_of(value);
    if (all.factors.size() == 1) {
      x = relu6_of_3_more(all.factors[0]);
      return x >= 0 && near(all.coefficient, 1.0 / 6) ? Function::kHardSigmoid : Function::kNone;
    }
    for (size_t side = 0; all.factors.size() == 2 && side < 2; ++side) {
      x = all.factors[side];
      const Function function = gate_of_x(all.factors[1 - side], all.coefficient);
      if (function != Function::kNone) return function;
    }
    return Function::kNone;
  }

 private:
  struct Product {
    double coefficient = 1;
    std::vector<int> factors;
  };

  bool near(double given, double exact) const { return std::abs(given / exact - 1) <= tolerance_; }

  std::optional<double> number(int value) {
    const std::optional<double> scalar = graph_.scalar(value);
    if (scalar) rank = std::max(rank, graph_.values[value].constant.rank());
    return scalar;
  }

  // A factor that has other readers is not taken apart, since x itself may be a product.
  void add_factors(int value, bool is_root, Product& product) {
    const bool is_private = is_root || graph_.values[value].readers.size() == 1;
    const auto made_by = [&](const char* type) {
      return is_private && value != x ? graph_.producer(value, type) : nullptr;
    };
    if (const auto scalar = number(value)) {
      product.coefficient *= *scalar;
    } else if (const Node* times = made_by("Mul"); times && product.factors.size() < 4) {
      for (int input : times->inputs) add_factors(input, false, product);
    } else if (const Node* over = made_by("Div"); over && number(over->inputs[1])) {
      product.coefficient /= *number(over->inputs[1]);
      add_factors(over->inputs[0], false, product);
    } else if (const Node* power = made_by("Pow"); power && number(power->inputs[1]) == 3.0) {
      product.factors.insert(product.factors.end(), 3, power->inputs[0]);
    } else {
      product.factors.push_back(value);
    }
  }

  Product product_of(int value) {
    Product product;
    add_factors(value, true, product);
    return product;
  }

  bool is_multiple_of_x(int value, double coefficient, size_t power = 1) {
    const Product product = product_of(value);
    return product.factors == std::vector<int>(power, x) && near(product.coefficient, coefficient);
  }

  // The u of value = u + term, or -1.
  int without_term(int value, double term) {
    const Node* sum = graph_.producer(value, "Add");
    for (size_t side = 0; sum && side < 2; ++side) {
      if (number(sum->inputs[side]) == term) return sum->inputs[1 - side];
    }
    return -1;
  }

  // The input of the node that computes `value`, if it is that function; or -1.
  int input_of(int value, Function function) const {
    const int producer = graph_.values[value].producer;
    if (producer < 0 || function_of(graph_, graph_.nodes[producer]) != function) return -1;
    return graph_.nodes[producer].inputs[0];
  }

  int relu6_of_3_more(int value) { return without_term(input_of(value, Function::kRelu6), 3); }

  // sqrt(2 / pi) * (x + 0.044715 x^3)
  bool is_gelu_polynomial(int value) {
    const Product product = product_of(value);
    if (product.factors.size() != 1 || !near(product.coefficient, 0.7978845608)) return false;
    const Node* sum = graph_.producer(product.factors[0], "Add");
    if (!sum) return false;
    const size_t side = sum->inputs[0] == x;
    return sum->inputs[1 - side] == x && is_multiple_of_x(sum->inputs[side], 0.044715, 3);
  }

  // The function that coefficient * x * gate is.
  Function gate_of_x(int gate, double coefficient) {
    if (const int u = input_of(gate, Function::kSigmoid); u >= 0 && coefficient == 1) {
      if (u == x) return Function::kSilu;
      if (is_multiple_of_x(u, 1.702)) return Function::kQuickGelu;
    }
    if ((input_of(gate, Function::kHardSigmoid) == x && coefficient == 1) ||
        (relu6_of_3_more(gate) == x && near(coefficient, 1.0 / 6))) {
      return Function::kHardSwish;
    }
    const int u = coefficient == 0.5 ? without_term(gate, 1) : -1;
    if (const Node* erf = graph_.producer(u, "Erf")) {
      if (is_multiple_of_x(erf->inputs[0], std::sqrt(0.5))) return Function::kGelu;
    }
    const Node* tanh = graph_.producer(u, "Tanh");
    return tanh && is_gelu_polynomial(tanh->inputs[0]) ? Function::kGeluTanh : Function::kNone;
  }

  const Graph& graph_;
  double tolerance_;  // of a constant, which the file rounded to the activations' type
};

}  // namespace

bool join_function(Graph& graph, Node& node) {
  if (node.type != "Mul" && node.type != "Div") return false;
  const DType type = graph.values[node.outputs[0]].type;
  if (!is_real(type)) return false;
  FunctionMatcher matcher(graph, type);
  const Function function = matcher.match(node.outputs[0]);
  if (function == Function::kNone) return false;
  graph.replace(node, kOwnDomain, "Function", {matcher.x});
  node.attributes = {{"function", static_cast<int64_t>(function)}, {"rank", matcher.rank}};
  return true;
}

}  // namespace ssmrt::module
