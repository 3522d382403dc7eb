// The epilogue of a Gemm or Pointwise.
#pragma once

#include "cpu/simd/simd.h"
#include "ops/pointwise.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

// Applies it in place to `count` values in scratch. `other` is read only if the epilogue combines.
void evaluate(const Epilogue& epilogue, float* values, const float* other, int64_t count);

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
