// The table of the ONNX ops that the compiler takes, and what a lowering sees of its node.
#pragma once

#include <set>

#include "compiler/fusion.h"
#include "compiler/module/builder.h"
#include "compiler/module/graph.h"

namespace ssmrt::module {

// Of the nodes that only rewrites make. No file can name it, as a domain has no spaces.
inline constexpr std::string_view kOwnDomain = "the compiler";

// Which rules may apply, and how often each has.
struct Rules {
  const std::set<std::string>& without;
  graph::RuleCounts& matches;

  bool allow(const char* rule) const { return !without.count(rule); }
  void count(const char* rule) const { ++matches[rule]; }
};

// One node, with its inputs as views. A lowering throws InvalidArgument for inputs that ONNX does
// not allow.
class Site {
 public:
  Site(const Graph& whole, const Node& own, std::vector<View>& views, Builder& builder,
       const Rules& allowed)
      : graph(whole), node(own), build(builder), rules(allowed), views_(views) {}

  const Graph& graph;
  const Node& node;
  Builder& build;
  const Rules& rules;

  const View& operator[](size_t port) const;
  // The site of the node that computes an input, if it is of this type. A lowering may read through
  // it, and the steps that are then not needed are dropped.
  std::optional<Site> producer(size_t port, std::string_view type) const;

  // Of an input that the operator lists as known.
  Ints integers(size_t port) const;
  std::vector<double> reals(size_t port) const;
  // What newer opsets have as an input, and older ones as an attribute. Empty if there is neither.
  Ints integers(size_t port, const char* attribute) const;
  // As a position among `rank` axes, where a negative one counts from the end.
  int64_t axis(int64_t given, int64_t rank) const;
  // The same for axes that must differ.
  Ints axes(Ints given, int64_t rank) const;

  DType output_type(size_t port = 0) const { return graph.values[node.outputs[port]].type; }
  void define(const View& view, size_t port = 0) const;
  void require(bool holds, const char* otherwise) const {
    if (!holds) throw InvalidArgument(otherwise);
  }

 private:
  std::vector<View>& views_;
};

// What partitioning knows of a node.
struct Query {
  const Graph& graph;
  const Node& node;
  const std::vector<bool>& constants;  // by value

  bool is_constant(size_t port) const { return node.has(port) && constants[node.inputs[port]]; }
  const Value& operator[](size_t port) const { return graph.input(node, port); }
};

enum Traits : unsigned {
  kEvaluates = 1,    // it can run on the host, on any type, when its inputs are known
  kRealsOnly = 2,    // it takes only fp32, fp16 and bf16 as its first input
  kReadsShape = 4,   // it reads its first input's shape, and not its values
  kManyOutputs = 8,  // otherwise a node with a second output is left
  kIsHeavy = 16,     // a region that has one is worth claiming
};

constexpr unsigned port_set(std::initializer_list<int> ports) {
  unsigned set = 0;
  for (int port : ports) set |= 1u << port;
  return set;
}

struct Operator {
  const char* type;
  void (*lower)(const Site& in);
  unsigned traits = 0;
  unsigned known_ports = 0;  // a `port_set` of the inputs whose values the lowering reads
  // Gives a clause on why the node must be left to onnxruntime, or null.
  const char* (*declines)(const Query& in) = nullptr;

  bool needs_known(size_t port) const { return port < 32 && known_ports >> port & 1; }
};

// Null if the compiler lacks it.
const Operator* find_operator(std::string_view domain, std::string_view type);
// One of ai.ssmrt's, or null.
const RegisteredOp* find_registered_op(std::string_view type);

// Lowers a node. An error names it as onnxruntime would, because export's guards put their message
// in their node's name.
void lower_node(const Site& in);

// Each file of lowering/ has a part of the table.
using Operators = std::vector<Operator>;
Operators einsum_operators();
Operators elementwise_operators();
Operators indexing_operators();
Operators layer_operators();
Operators movement_operators();
Operators norm_operators();
Operators pool_operators();
Operators reduction_operators();
Operators resize_operators();
Operators size_operators();
Operators our_operators();  // ai.ssmrt
// Of kOwnDomain.
Operators rewritten_elementwise_operators();
Operators rewritten_norm_operators();

}  // namespace ssmrt::module
