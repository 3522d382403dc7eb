// Transposition of fp32 matrices, a square of vectors at a time.
#pragma once

#include "cpu/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

// to[c][r] = from[r][c] for `rows` x `columns` elements, and nothing else is written.
void transpose(const float* from, int64_t from_pitch, int64_t rows, int64_t columns, float* to,
               int64_t to_pitch);

// The same into scratch, where zeros fill each row of `to` up to whole vectors.
void transpose_padded(const float* from, int64_t from_pitch, int64_t rows, int64_t columns,
                      float* to, int64_t to_pitch);

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
