// Linear or cubic resampling along one axis, in fp32.
#pragma once

#include "ops/module/strided.h"

namespace ssmrt {

// y[o, i, j] is the sum over the taps t of weights[i, t] * x[o, indices[i, t], j].
struct Interpolate {
  int64_t outer, length, inner, count, taps;
  Strided x;               // (outer, length, inner)
  Strided y;               // (outer, count, inner)
  const int32_t* indices;  // (count, taps), all within the length
  const float* weights;    // (count, taps)
};

}  // namespace ssmrt
