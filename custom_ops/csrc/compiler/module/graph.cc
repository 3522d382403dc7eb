#include "compiler/module/graph.h"

#include <unordered_map>

#include "compiler/module/evaluate.h"
#include "compiler/module/operators.h"

namespace ssmrt::module {

Graph::Graph(const graph::Source& source) {
  std::unordered_map<std::string_view, int> numbers;
  const auto number_of = [&](const std::string& name) {
    if (name.empty()) return -1;
    const auto [entry, is_new] = numbers.try_emplace(name, static_cast<int>(values.size()));
    if (!is_new) return entry->second;
    Value& value = values.emplace_back();
    value.name = name;
    if (const auto declared = source.values.find(name); declared != source.values.end()) {
      value.type = declared->second.type;
      value.shape = declared->second.shape;
    }
    return entry->second;
  };

  for (const graph::SourceTensor& input : source.inputs) inputs.push_back(number_of(input.name));
  for (const graph::SourceTensor& given : source.constants) {
    Value& value = values[number_of(given.name)];
    value.type = given.type;
    value.shape = given.shape;
    value.was_int8 = given.type == kInt8;
    value.constant = View::dense(static_cast<int>(constants.buffers.size()), given.type,
                                 given.shape, iota(given.shape.size()));
    const std::shared_ptr<char> borrowed(std::shared_ptr<char>(),
                                         static_cast<char*>(const_cast<void*>(given.data)));
    constants.buffers.push_back({Place::kWeight, given.type, count_of(given.shape), -1, borrowed});
  }
  nodes.reserve(source.nodes.size());
  for (const graph::SourceNode& given : source.nodes) {
    Node& node = nodes.emplace_back();
    node.name = given.name;
    node.type = given.type;
    node.version = given.version;
    node.attributes = given.attributes;
    node.op = find_operator(given.domain, given.type);
    std::vector<int> read;
    for (const std::string& name : given.inputs) read.push_back(number_of(name));
    for (const std::string& name : given.captured) read.push_back(number_of(name));
    set_inputs(node, std::move(read));
    for (const std::string& name : given.outputs) {
      const int output = node.outputs.emplace_back(number_of(name));
      if (output >= 0) values[output].producer = static_cast<int>(nodes.size()) - 1;
    }
  }
  for (const std::string& name : source.outputs) {
    const int output = outputs.emplace_back(number_of(name));
    values[output].is_output = true;
  }
}

std::optional<double> Graph::scalar(int value) const {
  if (value < 0) return std::nullopt;
  const View& view = values[value].constant;
  if (!view || view.elements() != 1 || !constants[view].host) return std::nullopt;
  return read_reals(constants, view)[0];
}

const Node* Graph::producer(int value, std::string_view type) const {
  if (value < 0 || values[value].producer < 0) return nullptr;
  const Node& node = nodes[values[value].producer];
  return node.op && node.type == type ? &node : nullptr;
}

Node* Graph::only_reader(int value) {
  const Value& read = values[value];
  return read.readers.size() == 1 && !read.is_output ? &nodes[read.readers[0]] : nullptr;
}

void Graph::set_inputs(Node& node, std::vector<int> new_inputs) {
  const int number = static_cast<int>(&node - nodes.data());
  for (int input : node.inputs) {
    if (input < 0) continue;
    std::vector<int>& readers = values[input].readers;
    readers.erase(std::find(readers.begin(), readers.end(), number));
  }
  node.inputs = std::move(new_inputs);
  for (int input : node.inputs) {
    if (input >= 0) values[input].readers.push_back(number);
  }
}

void Graph::replace(Node& node, std::string_view domain, const char* type,
                    std::vector<int> new_inputs) {
  node.type = type;
  node.op = find_operator(domain, type);
  node.attributes.clear();
  set_inputs(node, std::move(new_inputs));
}

void Graph::remove(Node& node) {
  set_inputs(node, {});
  node.op = nullptr;
  node.layer.reset();
  node.outputs.clear();
}

void Graph::remove_unread_nodes() {
  const auto is_read = [&](int value) {
    return value >= 0 && (values[value].is_output || !values[value].readers.empty());
  };
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    if (std::none_of(node->outputs.begin(), node->outputs.end(), is_read)) remove(*node);
  }
}

}  // namespace ssmrt::module
