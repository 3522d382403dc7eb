// onnxruntime's graph, read into the compiler's plain data.
#pragma once

#include <memory>

#include "compiler/source.h"
#include "ort/api.h"

namespace ssmrt::ort {

// The result points into the graph's initializers.
graph::Source read_graph(const OrtGraph* given);

// A constant that a subgraph reads of a graph around it. It is a copy, because onnxruntime shows it
// to a provider that claims nodes, and not when the provider compiles them.
struct OuterConstant {
  graph::SourceTensor tensor;
  std::shared_ptr<const std::string> bytes;
};

// Adds what a subgraph reads of the graphs around it to its source, which then points into the
// result.
std::vector<OuterConstant> read_outer_values(const OrtGraph* subgraph, graph::Source& source);

// Where the node that replaces a graph has its inputs, and the constants that it keeps.
struct Ports {
  std::vector<size_t> inputs;
  std::map<std::string, size_t> constants;
};

// Orders the inputs and outputs of `source` as that node has them.
Ports order_like(const OrtNode* fused, graph::Source& source);

}  // namespace ssmrt::ort
