// Settings of the thread that is about to run a session. onnxruntime passes none on to a kernel.
#include "capi/internal.h"
#include "cpu/cancellation.h"
#include "cpu/simd/float_mode.h"

uint64_t ssmrt_flush_denormals(void) { return ssmrt::cpu::flush_denormals(); }

void ssmrt_restore_float_mode(uint64_t mode) { ssmrt::cpu::restore_float_mode(mode); }

void ssmrt_watch_cancellation(const int32_t* flag) { ssmrt::cpu::watch_cancellation(flag); }
