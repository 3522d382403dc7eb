#include "cpu/simd/float_mode.h"

#include "capi/internal.h"

uint64_t ssmrt_flush_denormals(void) { return ssmrt::cpu::flush_denormals(); }

void ssmrt_restore_float_mode(uint64_t mode) { ssmrt::cpu::restore_float_mode(mode); }
