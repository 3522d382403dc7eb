// A single-threaded GEMV for a few tokens, on unquantised weights that come from memory.
#pragma once

#include "cpu/simd/convert.h"
#include "cpu/tasks.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

// Up to this many tokens, reading the weights takes longer than multiplying them.
inline constexpr int64_t kMostGemvTokens = 8;

// out (tokens, outputs) = in (tokens, depth) * weights[outputs]^T.
void gemv(Matrix in, int64_t tokens, int64_t depth, DType weight_type, const void* weights,
          Range outputs, const Tile& out);

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
