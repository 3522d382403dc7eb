// The activations that kernels know by name.
#pragma once

#include "compiler/module/operators.h"

namespace ssmrt::module {

// kNone unless the node is one of them, applied to its first input.
Function function_of(const Graph& graph, const Node& node);

}  // namespace ssmrt::module
