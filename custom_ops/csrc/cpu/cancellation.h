// Stopping a long kernel between two of its tasks.
#pragma once

#include <cstdint>

namespace ssmrt::cpu {

// The kernels that this thread starts from now on throw once `*flag` is not 0. Null ends that.
void watch_cancellation(const volatile int32_t* flag);

}  // namespace ssmrt::cpu
