// Layer normalisation of contiguous rows, in fp32.
#pragma once

#include "ops/pointwise.h"

namespace ssmrt {

// y = function(normalise(x + residual) * weight + bias) * gate_function(gate). Each operand may be
// of any floating type.
struct LayerNorm {
  int64_t rows, width;
  Operand x, y;
  Operand residual, sum;       // both optional; `sum` receives x + residual
  Operand gate;                // optional
  const float *weight, *bias;  // both optional: (width)
  float eps;
  bool subtracts_mean;  // without, it is RMSNorm
  Function function, gate_function;
};

}  // namespace ssmrt
