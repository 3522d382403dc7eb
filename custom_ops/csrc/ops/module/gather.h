// A lookup along one axis, by indices in the device's memory.
#pragma once

#include "ops/module/strided.h"

namespace ssmrt {

// y[o, i, j] = x[o, indices[i], j]. A negative index counts from the end. One that is out of range
// gives zeros and sets *out_of_range, which the executor reports after the run.
struct Gather {
  int64_t outer, length, inner, count;
  Strided x;        // (outer, length, inner), of any type
  Strided indices;  // (count), of int32 or int64
  Strided y;        // (outer, count, inner), of x's type
  int32_t* out_of_range;
};

}  // namespace ssmrt
