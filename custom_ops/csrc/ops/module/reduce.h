// Kernels that work along the middle axis of (outer, length, inner), in fp32.
#pragma once

#include "ops/module/strided.h"

namespace ssmrt {

enum class Reduction : int32_t { kSum, kSumOfSquares, kMax, kMin };

// y = scale * reduce(x). Global average pooling is (batch, pixels, channels).
struct Reduce {
  int64_t outer, length, inner;
  Strided x;  // (outer, length, inner)
  Strided y;  // (outer, inner)
  Reduction reduction;
  float scale;
};

struct Softmax {
  int64_t outer, length, inner;
  Strided x, y;  // (outer, length, inner)
  bool is_log;
};

}  // namespace ssmrt
