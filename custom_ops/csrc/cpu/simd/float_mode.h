// The calling thread's treatment of denormal numbers.
#pragma once

#include <cstdint>

namespace ssmrt::cpu {

// Makes denormal inputs and results zero. Returns the mode before, for restore_float_mode.
uint64_t flush_denormals();
void restore_float_mode(uint64_t mode);

}  // namespace ssmrt::cpu
