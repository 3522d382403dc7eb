// Rewrites of a region's graph. They run once, before any size is known, so they hold for all
// shapes. Each is in its own file of rewrites/.
#pragma once

#include "compiler/module/operators.h"

namespace ssmrt::module {

// These are not optional. The first computes every node whose inputs are constant. The second gives
// each node that can have one a Layer, and takes the weights from its inputs.
void fold_constants(Graph& graph, const Rules& rules);
void find_layers(Graph& graph);

// Each of these looks at one node, and returns whether it changed the graph.
bool lower_int8_layer(Graph& graph, Node& node);
bool join_norm(Graph& graph, Node& node);
bool join_function(Graph& graph, Node& node);
bool fold_affine(Graph& graph, Node& node);
bool join_siblings(Graph& graph, Node& node);
bool fold_input_norm(Graph& graph, Node& node);

// The second half of that last rule, once the layer's weights are (outputs, inputs) in fp32.
void fold_input_norm(const Layer& layer, float* weights, std::vector<float>& bias);

}  // namespace ssmrt::module
