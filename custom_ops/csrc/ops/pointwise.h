// The elementwise kernel that runs a graph's standard ONNX nodes. It computes in fp32 and rounds
// once, when it stores.
#pragma once

#include "core/arguments.h"

namespace ssmrt {

// A matrix of activations whose rows are contiguous. An absent one has no data.
struct Operand {
  void* data = nullptr;
  DType type = DType::kAbsent;
  int64_t stride = 0;  // elements from one row to the next; 0 repeats the first
};

// The hard sigmoid is relu6(u + 3) / 6, and the quick GELU is u * sigmoid(1.702 u).
enum class Function : int32_t {
  kNone,
  kSigmoid,
  kSilu,
  kRelu,
  kRelu2,
  kGelu,
  kGeluTanh,
  kRelu6,
  kHardSigmoid,
  kHardSwish,
  kQuickGelu
};
enum class Combine : int32_t { kNone, kAdd, kMultiply };

// Applied to a value u in this order: the function, the scale, and a sum or product with another
// value.
struct Epilogue {
  Function function = Function::kNone;
  float scale = 1;
  Combine combine = Combine::kNone;

  SSMRT_INLINE bool is_identity() const {
    return function == Function::kNone && scale == 1 && combine == Combine::kNone;
  }
};

// y = epilogue(x, other). It serves for copies, casts and gathers too.
struct Pointwise {
  int64_t rows, width;
  Operand x, other, y;
  const int32_t* x_rows;  // optional: the row of x for each row of y
  Epilogue epilogue;
};

}  // namespace ssmrt
