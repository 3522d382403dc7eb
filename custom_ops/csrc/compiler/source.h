// An ONNX graph as plain data, so that the compiler does not depend on onnxruntime.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/call.h"

namespace ssmrt::graph {

// Only sizes and ids have this type, and no kernel takes it.
inline constexpr DType kFloat64{11};

struct SourceTensor {
  std::string name;
  DType type = DType::kAbsent;  // absent if it is not a tensor of known rank
  std::vector<int64_t> shape;   // a free size is negative
  const void* data = nullptr;   // of a constant, in host memory
  std::string rows_of = {};     // of an input: another that always has as many rows, if any
};

struct SourceNode {
  std::string name, domain, type;
  std::vector<std::string> inputs, outputs;          // an absent one is empty
  std::map<std::string, AttributeValue> attributes;  // a small tensor is the text of its bytes
  int version = 0;                                   // of the op's definition
  std::vector<std::string> captured = {};            // the values that its subgraphs read
};

// What the file declares of a value, or onnxruntime has inferred.
struct SourceType {
  DType type = DType::kAbsent;  // absent if it is not a tensor
  std::optional<std::vector<int64_t>> shape;
};

struct Source {
  std::vector<SourceTensor> inputs, constants;
  std::vector<SourceNode> nodes;  // in topological order
  std::vector<std::string> outputs;
  std::map<std::string, SourceType> values;  // the inputs, and the nodes' outputs
};

}  // namespace ssmrt::graph
