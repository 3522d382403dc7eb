// A batch of GEMMs on two computed tensors. Kernels accumulate in fp32.
#pragma once

#include "ops/module/strided.h"

namespace ssmrt {

// y = scale * a b, all of one floating type.
struct BatchedGemm {
  int64_t outer, inner;  // two batch axes, such as sequences and heads
  int64_t m, n, k;
  Strided a;  // (outer, inner, m, k)
  Strided b;  // (outer, inner, k, n)
  Strided y;  // (outer, inner, m, n), with contiguous rows
  float scale;
};

}  // namespace ssmrt
