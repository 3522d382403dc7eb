// The kernels as built for one instruction set.
#pragma once

#include "cpu/kernels.h"
#include "cpu/module/kernels.h"

namespace ssmrt::cpu {

struct Level {
#define SSMRT_MEMBER(Op, kernel) void (*kernel)(const Op& op, const Context& context);
  SSMRT_CPU_KERNELS(SSMRT_MEMBER)
  SSMRT_CPU_MODULE_KERNELS(SSMRT_MEMBER)
#undef SSMRT_MEMBER
  std::vector<char> (*pack_filter)(const Filter& filter);
};

// Each is defined by one build of level.cc; the last two exist only on x86-64.
extern const Level kBaselineLevel, kAvx2Level, kAvx512Level;

// Whether the processor has VNNI, or Arm's dot product, at the width of the level in use.
bool has_byte_dot_product();
// Whether it has Arm's i8mm.
bool has_byte_matrix_product();
// Whether the AVX-512 level is in use, and may use AVX-512's bf16 instructions or AMX.
bool has_bf16_dot_product();
bool has_amx();
// AMD's processors issue as many bf16 dot products as FMAs, and Intel's half as many or fewer.
bool bf16_dot_product_beats_fma();

}  // namespace ssmrt::cpu
