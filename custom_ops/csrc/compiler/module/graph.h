// A module's nodes and values, before any size is known. Partitioning reads it, and rewrites change
// it once for all shapes.
#pragma once

#include <map>

#include "compiler/module/program.h"

namespace ssmrt::module {

struct Operator;
struct Layer;

struct Value {
  std::string name;
  DType type = DType::kAbsent;  // absent if it is not a tensor
  std::optional<Ints> shape;    // as the file declares it; a free size is negative
  int producer = -1;
  std::vector<int> readers;  // a node is here once for each port
  bool is_output = false;
  View constant;          // absent unless it is one
  bool was_int8 = false;  // a constant that was computed from 8-bit integers
};

struct Node {
  std::string name, type;
  int version = 0;                   // of the op's definition
  std::vector<int> inputs, outputs;  // an absent one is -1
  std::map<std::string, AttributeValue> attributes;
  const Operator* op = nullptr;  // null if the compiler lacks it, or once it has been removed
  bool is_on_host = false;       // a size depends on its values, so they must be known
  std::shared_ptr<Layer> layer = {};

  bool has(size_t port) const { return port < inputs.size() && inputs[port] >= 0; }
  bool has(const char* attribute) const { return attributes.count(attribute); }
  // Throws InvalidArgument if it has another type.
  template <class T>
  T attribute(const char* key, T otherwise) const {
    const auto found = attributes.find(key);
    if (found == attributes.end()) return otherwise;
    if (const T* value = std::get_if<T>(&found->second)) return *value;
    throw InvalidArgument(std::string("the attribute ") + key + " has the wrong type");
  }
  int64_t integer(const char* key, int64_t otherwise) const { return attribute(key, otherwise); }
  Ints integers(const char* key, Ints otherwise = {}) const { return attribute(key, otherwise); }
  float real(const char* key, float otherwise) const { return attribute(key, otherwise); }
  std::string text(const char* key, std::string otherwise) const {
    return attribute(key, otherwise);
  }
};

class Graph {
 public:
  // Its constants point into `source` until they are uploaded.
  explicit Graph(const graph::Source& source);

  std::vector<Value> values;
  std::vector<Node> nodes;  // in topological order
  std::vector<int> inputs, outputs;
  Program constants;  // the buffers of the constant values, and no steps

  const Value& input(const Node& node, size_t port) const { return values[node.inputs[port]]; }
  // Absent if the node lacks that input, or if it is not a constant.
  View constant(const Node& node, size_t port) const {
    return node.has(port) ? input(node, port).constant : View{};
  }
  // The value of a constant with one element.
  std::optional<double> scalar(int value) const;
  // Null unless a node of this type computes the value.
  const Node* producer(int value, std::string_view type) const;
  // The node that alone reads a value, once; null if the value is an output.
  Node* only_reader(int value);

  void set_inputs(Node& node, std::vector<int> new_inputs);
  // Makes it a node of another type, with the same outputs.
  void replace(Node& node, std::string_view domain, const char* type, std::vector<int> new_inputs);
  void remove(Node& node);
  void remove_unread_nodes();
};

}  // namespace ssmrt::module
