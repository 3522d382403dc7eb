// The epilogue of a Gemm or Pointwise, and access to operands whose type is known only at run time.
#pragma once

#include "cuda/arch/math.cuh"
#include "cuda/runtime/launch.cuh"
#include "ops/pointwise.h"

namespace ssmrt::cuda {

__device__ __forceinline__ float evaluate(Function function, float u) {
  const float positive = u < 0 ? 0.0f : u;
  switch (function) {
    case Function::kSigmoid:
      return sigmoid(u);
    case Function::kSilu:
      return silu(u);
    case Function::kRelu:
      return positive;
    case Function::kRelu2:
      return positive * positive;
    case Function::kGelu:
      return 0.5f * u * (1.0f + erff(0.70710678f * u));
    case Function::kGeluTanh:
      return u * sigmoid(1.59576912f * u * fmaf(0.044715f * u, u, 1.0f));
    case Function::kRelu6:
      return u > 6 ? 6.0f : positive;
    case Function::kHardSigmoid:
      return u > 3 ? 1.0f : u < -3 ? 0.0f : fmaf(u, 1.0f / 6, 0.5f);
    case Function::kHardSwish:
      return u * __saturatef(fmaf(u, 1.0f / 6, 0.5f));
    case Function::kQuickGelu:
      return u * sigmoid(1.702f * u);
    default:
      return u;
  }
}

__device__ __forceinline__ float evaluate(const Epilogue& epilogue, float u, float other) {
  u = evaluate(epilogue.function, u) * epilogue.scale;
  if (epilogue.combine == Combine::kNone) return u;
  return epilogue.combine == Combine::kAdd ? u + other : u * other;
}

template <class T>
__device__ __forceinline__ T* element(const Operand& matrix, int64_t row, int64_t column) {
  return static_cast<T*>(matrix.data) + row * matrix.stride + column;
}

// Leaves `values` as they are if the matrix is absent.
template <int kCount>
__device__ __forceinline__ void read(const Operand& matrix, int64_t row, int64_t column,
                                     float (&values)[kCount]) {
  if (!matrix.data) return;
  with_type(matrix.type,
            [&](auto t) { load_floats(element<decltype(t)>(matrix, row, column), values); });
}

template <int kCount>
__device__ __forceinline__ void write(const Operand& matrix, int64_t row, int64_t column,
                                      const float (&values)[kCount]) {
  with_type(matrix.type,
            [&](auto t) { store_floats(element<decltype(t)>(matrix, row, column), values); });
}

// Whether every row starts at a multiple of `count` elements.
inline bool rows_start_at(int count, const Operand& matrix) {
  return matrix.stride % count == 0 && aligned(count * size_of(matrix.type), matrix.data);
}

}  // namespace ssmrt::cuda
