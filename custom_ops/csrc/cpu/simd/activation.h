// The activations that ops take by name.
#pragma once

#include "core/arguments.h"
#include "cpu/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

// In place, on exactly `count` values in each of `rows` rows.
void activate(Activation activation, float* values, int64_t pitch, int64_t rows, int64_t count);

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
