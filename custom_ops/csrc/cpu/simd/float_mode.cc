#include "cpu/simd/float_mode.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace ssmrt::cpu {
namespace {

#if defined(__x86_64__)
constexpr uint64_t kFlushBits = 0x8040;  // FTZ and DAZ
uint64_t read_mode() { return _mm_getcsr(); }
void write_mode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushBits = 1 << 24;  // FZ
uint64_t read_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void write_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
constexpr uint64_t kFlushBits = 0;
uint64_t read_mode() { return 0; }
void write_mode(uint64_t) {}
#endif

}  // namespace

uint64_t flush_denormals() {
  const uint64_t before = read_mode();
  write_mode(before | kFlushBits);
  return before;
}

void restore_float_mode(uint64_t mode) { write_mode(mode); }

}  // namespace ssmrt::cpu
