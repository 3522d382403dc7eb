// Lowers an ONNX graph to a program, with at most a few steps for each node.
#pragma once

#include <stdexcept>

#include "compiler/ir.h"
#include "compiler/source.h"

namespace ssmrt::graph {

// Why a graph cannot be compiled. The message is a clause that names the node or tensor.
struct Refusal : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// It reads the constants that are sizes or scalars. The program keeps pointers to all the others.
Program lower(const Source& source);

}  // namespace ssmrt::graph
