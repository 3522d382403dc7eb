// Normalisation with a residual add, gate and groups. The definition is the reference in
// rms_norm.py.
#pragma once

#include "core/arguments.h"

namespace ssmrt {

struct RmsNorm {
  static const Schema& schema();
  static RmsNorm bind(Binder& in);
  Bucket bucket() const;

  DType type;
  int64_t tokens, width;
  int64_t group_size;          // divides width
  Rows x, gate;                // (width); gate is optional
  const float *weight, *bias;  // each optional: (width)
  const float* residual;       // optional: (tokens, width)
  void* y;                     // (tokens, width)
  float* sum;                  // with a residual: (tokens, width)
  bool norm_before_gate, subtract_mean;
  float eps;
};

}  // namespace ssmrt
