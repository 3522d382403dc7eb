// A linear layer on quantised weights. The definition is the reference in quantized_linear.py.
#pragma once

#include "core/arguments.h"
#include "core/quantized_matrix.h"

namespace ssmrt {

struct QuantizedLinear {
  static const Schema& schema();
  static QuantizedLinear bind(Binder& in);
  Bucket bucket() const;

  DType type;
  int64_t tokens, inputs, features;  // neither size need be whole tiles
  Rows x;                            // (inputs)
  QuantizedMatrix weight;
  const float* bias;  // optional: (features)
  void* y;            // (tokens, features)
};

}  // namespace ssmrt
