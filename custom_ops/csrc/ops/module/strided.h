// A tensor whose axes lie in memory in any order, which is how compiled modules pass their values.
#pragma once

#include "core/arguments.h"

namespace ssmrt {

inline constexpr int kMaxAxes = 8;

// The kernel's arguments give its sizes. An absent one has no data.
struct Strided {
  void* data = nullptr;  // the element whose indices are all 0
  DType type = DType::kAbsent;
  int64_t strides[kMaxAxes] = {};  // in elements; 0 broadcasts, and a negative one runs backwards
};

// Output o reads inputs o * stride - pad + tap * dilation. Those outside [0, input) are padding.
struct Window {
  int64_t input = 1, output = 1, taps = 1, stride = 1, dilation = 1, pad = 0;
};

}  // namespace ssmrt
