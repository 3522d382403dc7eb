// AMX's instructions, for the AVX-512 level. They are inline assembly, so that they need no further
// build of all the kernels. Use them only if has_amx().
#pragma once

#include "cpu/simd/simd.h"

#define SSMRT_AMX (HWY_TARGET == HWY_AVX3)
#if SSMRT_AMX

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE::amx {

// The shapes of the eight tile registers, as the processor reads them.
struct alignas(64) Shapes {
  uint8_t palette, reserved[15];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

// Holds this thread's tile registers. While they are held, every context switch saves 8 KB more.
class Registers {
 public:
  explicit Registers(const Shapes& shapes) { asm volatile("ldtilecfg %0" ::"m"(shapes)); }
  Registers(const Registers&) = delete;
  Registers& operator=(const Registers&) = delete;
  ~Registers() { asm volatile("tilerelease"); }
};

template <int kTile>
HWY_INLINE void zero() {
  asm volatile("tilezero %%tmm%c0" ::"n"(kTile));
}

// The rows are `pitch` bytes apart.
template <int kTile>
HWY_INLINE void load(const void* from, int64_t pitch) {
  asm volatile("tileloadd (%0,%1), %%tmm%c2" ::"r"(from), "r"(pitch), "n"(kTile) : "memory");
}

// load(), with the hint that the rows need not stay in L1.
template <int kTile>
HWY_INLINE void stream(const void* from, int64_t pitch) {
  asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" ::"r"(from), "r"(pitch), "n"(kTile) : "memory");
}

template <int kTile>
HWY_INLINE void store(void* to, int64_t pitch) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" ::"r"(to), "r"(pitch), "n"(kTile) : "memory");
}

// sums += left * right. A row of `right` has a pair along K for each column.
template <int kSums, int kLeft, int kRight>
HWY_INLINE void add_bf16_product() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"n"(kSums), "n"(kLeft), "n"(kRight));
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE::amx
HWY_AFTER_NAMESPACE();

#endif
