// Single-threaded GEMMs on matrices that fit the cache. Callers do the blocking.
#pragma once

#include "cpu/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

// The columns that `multiply` computes in one pass. Narrower GEMMs run below its full speed.
inline constexpr int64_t kPanel = kLanes * (kRegisters == 32 ? 4 : 2);

// A left operand. It is read one element at a time, so any layout serves without a copy.
struct LeftMatrix {
  const float* data;
  int64_t row_step;
  int64_t column_step;
};

HWY_INLINE LeftMatrix as_is(const float* data, int64_t pitch) { return {data, pitch, 1}; }
HWY_INLINE LeftMatrix transposed(const float* data, int64_t pitch) { return {data, 1, pitch}; }

// GEMM's beta term: nothing, or the output's old contents times `factors`.
struct Onto {
  enum Kind { kNothing, kOld, kScaled, kScaledRows, kScaledColumns };
  Kind kind = kNothing;
  const float* factors = nullptr;
};

// out = onto + left (rows, depth) * right (depth, columns). The rows of `right` and `out` are read
// and written as whole vectors.
void multiply(int64_t rows, int64_t columns, int64_t depth, LeftMatrix left, const float* right,
              int64_t right_pitch, float* out, int64_t out_pitch, Onto onto = {});

// out[r][c] = left[r] . right[c], for so few `rows` that transposing an operand would not pay.
// Touches nothing outside the three matrices.
void dot_rows(int64_t rows, int64_t columns, int64_t depth, const float* left, int64_t left_pitch,
              const float* right, int64_t right_pitch, float* out, int64_t out_pitch);

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
