// One node while it is lowered: its operands as views, and the checks that all nodes share.
#pragma once

#include <map>
#include <set>
#include <string>

#include "compiler/lowering/lowering.h"

namespace ssmrt::graph {

// What has been lowered so far.
struct Scope {
  Program program;
  std::map<std::string, const SourceTensor*> constants;
  std::set<std::string> upcasts;  // the constants that are a Cast to fp32 of a 16-bit one
  std::map<std::string, View> views;
  std::map<std::string, View> transposes;  // of constants
};

bool is_activation_type(DType type);
// Refuses a shape with negative, too many or too large sizes. The message names `owner`.
Shape checked_shape(const int64_t* sizes, size_t rank, const std::string& owner);

// Every method that names an input throws a Refusal unless the input is of the kind asked for.
class NodeReader {
 public:
  NodeReader(const SourceNode& node, Scope& scope)
      : node(node), program(scope.program), scope_(scope) {}

  bool has(size_t input) const { return input < node.inputs.size() && !node.inputs[input].empty(); }
  // Null unless the input is a constant.
  const SourceTensor* constant(size_t input) const;
  // Whether it is a 16-bit constant that the graph casts to fp32.
  bool is_upcast(size_t input) const {
    return has(input) && scope_.upcasts.count(node.inputs[input]);
  }
  // An upcast constant is converted when the weights are packed.
  View any(size_t input) const;
  // As `any`, but an upcast constant keeps its 16 bits, for kernels that convert it as they read.
  View as_stored(size_t input) const;
  View activations(size_t input) const;
  View token_indices(size_t input) const;
  // A constant matrix in the floating-point type in which it is stored, or its transpose.
  View matrix(size_t input, bool transposed) const;
  std::vector<int64_t> integers(size_t input) const;

  template <class T>
  T attribute(const char* name, T absent) const {
    const auto found = node.attributes.find(name);
    if (found == node.attributes.end()) return absent;
    require(std::holds_alternative<T>(found->second), "has an attribute of the wrong type");
    return std::get<T>(found->second);
  }

  // Refuses an axis unless it is the one after that of the rows.
  void require_second_axis(int64_t axis, const View& view) const;
  void require_same_rows(const View& a, const View& b) const;
  void require(bool holds, std::string_view complaint) const {
    if (!holds) refuse(complaint);
  }
  [[noreturn]] void refuse(std::string_view complaint) const;

  // A new buffer in the arena, with as many rows as `like`.
  View temporary(const View& like, DType type, const Shape& shape) const;
  void define(size_t output, const View& view) const;
  // Defines the first output as `constant` in fp32.
  void define_upcast(const SourceTensor& constant) const;

  const SourceNode& node;
  Program& program;

 private:
  View named(const std::string& name) const;

  Scope& scope_;
};

// Each throws a Refusal for a type of node that it does not know.
void lower_standard_node(const NodeReader& in);
void lower_our_node(const NodeReader& in);

}  // namespace ssmrt::graph
