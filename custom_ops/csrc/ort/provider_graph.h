// onnxruntime's graph, read into the compiler's plain data.
#pragma once

#include "graph/source.h"
#include "ort/api.h"

namespace ssmrt::ort {

// The result points into the graph's initializers.
graph::Source read_graph(const OrtGraph* given);

// Orders the inputs and outputs as the node that will replace the graph has them.
void order_like(const OrtNode* fused, graph::Source& source);

}  // namespace ssmrt::ort
