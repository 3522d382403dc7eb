#include "compiler/module/operators.h"

#include "compiler/module/evaluate.h"

namespace ssmrt::module {
namespace {

using Table = std::map<std::string_view, Operator>;

Table table_of(std::initializer_list<Operators> parts) {
  Table table;
  for (const Operators& part : parts) {
    for (const Operator& op : part) table.emplace(op.type, op);
  }
  return table;
}

}  // namespace

const Operator* find_operator(std::string_view domain, std::string_view type) {
  static const std::map<std::string_view, Table> kDomains = {
      {"", table_of({einsum_operators(), elementwise_operators(), indexing_operators(),
                     layer_operators(), movement_operators(), norm_operators(), pool_operators(),
                     reduction_operators(), resize_operators(), size_operators()})},
      {"ai.ssmrt", table_of({our_operators()})},
      {kOwnDomain, table_of({rewritten_elementwise_operators(), rewritten_norm_operators()})},
  };
  const auto table = kDomains.find(domain == "ai.onnx" ? "" : domain);
  if (table == kDomains.end()) return nullptr;
  const auto found = table->second.find(type);
  return found == table->second.end() ? nullptr : &found->second;
}

void lower_node(const Site& in) {
  try {
    in.node.op->lower(in);
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(in.node.type + " '" + in.node.name + "' Status Message: " + error.what());
  }
}

const View& Site::operator[](size_t port) const {
  require(node.has(port), "it lacks an input");
  const View& constant = graph.input(node, port).constant;
  return constant ? constant : views_[node.inputs[port]];
}

std::optional<Site> Site::producer(size_t port, std::string_view type) const {
  const Node* found = node.has(port) ? graph.producer(node.inputs[port], type) : nullptr;
  if (!found) return std::nullopt;
  return Site(graph, *found, views_, build, rules);
}

Ints Site::integers(size_t port) const { return read_integers(build.program, (*this)[port]); }

std::vector<double> Site::reals(size_t port) const {
  return read_reals(build.program, (*this)[port]);
}

Ints Site::integers(size_t port, const char* attribute) const {
  return node.has(port) ? integers(port) : node.integers(attribute);
}

int64_t Site::axis(int64_t given, int64_t rank) const {
  if (given >= -rank && given < rank) return given < 0 ? given + rank : given;
  throw InvalidArgument("there is no axis " + std::to_string(given) + " among " +
                        std::to_string(rank));
}

Ints Site::axes(Ints given, int64_t rank) const {
  for (auto next = given.begin(); next != given.end(); ++next) {
    *next = axis(*next, rank);
    require(std::find(given.begin(), next, *next) == next, "it names an axis twice");
  }
  return given;
}

void Site::define(const View& view, size_t port) const {
  if (port >= node.outputs.size() || node.outputs[port] < 0) return;
  require(view.type == output_type(port), "an output is declared with the wrong type");
  views_[node.outputs[port]] = view;
}

}  // namespace ssmrt::module
