// A batch may mix prefill and decode. A scan's chunked kernels take the longer sequences, and its
// decode kernel the rest.
#pragma once

#include "core/arguments.h"

namespace ssmrt::cuda {

inline constexpr int64_t kShortestPrefill = 2;

// False if no sequence can be shorter than that.
inline bool may_have_decodes(const Sequences& sequences) {
  return sequences.tokens - (sequences.count - 1) * sequences.max_length < kShortestPrefill;
}

}  // namespace ssmrt::cuda
