// Layer normalisation on one thread, for kernels that run it on rows which they have just computed.
#pragma once

#include "cpu/simd/simd.h"
#include "cpu/tasks.h"
#include "ops/module/layer_norm.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

// If `x` has data, it holds those rows, and replaces the op's own.
void normalise_rows(const LayerNorm& op, Range rows, Matrix x = {});

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
