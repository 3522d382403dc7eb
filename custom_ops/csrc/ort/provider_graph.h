// onnxruntime's graph, read into the compiler's plain data.
#pragma once

#include "compiler/source.h"
#include "ort/api.h"

namespace ssmrt::ort {

// The result points into the graph's initializers.
graph::Source read_graph(const OrtGraph* given);

// Where the node that replaces a graph has its inputs, and the constants that it keeps.
struct Ports {
  std::vector<size_t> inputs;
  std::map<std::string, size_t> constants;
};

// Orders the inputs and outputs of `source` as that node has them.
Ports order_like(const OrtNode* fused, graph::Source& source);

}  // namespace ssmrt::ort
