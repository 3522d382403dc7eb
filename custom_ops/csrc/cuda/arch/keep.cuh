// A hint for kernels that are bound by the latency of one warp's instructions.
#pragma once

namespace ssmrt::cuda {

// Makes the compiler work a value out here and keep it in a register. Otherwise it may do so only
// where the value is used: after a wait, or again in every turn of a loop.
template <class Value>
__device__ __forceinline__ void keep(Value& value) {
  if constexpr (sizeof value == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
}

}  // namespace ssmrt::cuda
