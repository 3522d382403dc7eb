// The activation functions, on rows of fp32.
#pragma once

#include "cpu/simd/simd.h"
#include "ops/pointwise.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

// y = function(x) + addend, on exactly `count` values in each of `rows` rows. The addend is
// optional, and y may be either operand.
void activate(Function function, Matrix x, Matrix addend, int64_t rows, int64_t count, float* y,
              int64_t y_pitch);

// In place.
void activate(Activation activation, float* values, int64_t pitch, int64_t rows, int64_t count);

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
