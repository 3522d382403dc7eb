// How a block finds its sequence in a packed batch, since the host never reads the offsets.
#pragma once

#include "core/arguments.h"

namespace ssmrt::cuda {

// The last sequence b for which `start(b)`, which must not decrease, is at most `wanted`.
template <class Start>
__device__ __forceinline__ int64_t last_starting_by(const Sequences& sequences, int64_t wanted,
                                                    Start start) {
  int64_t low = 0, high = sequences.count - 1;
  while (low < high) {
    const int64_t middle = (low + high + 1) / 2;
    if (start(middle) <= wanted) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

}  // namespace ssmrt::cuda
