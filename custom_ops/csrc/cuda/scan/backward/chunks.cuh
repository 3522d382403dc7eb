// The chunks that a backward pass cuts its sequences into, numbered across the whole batch.
#pragma once

#include "cuda/runtime/launch.cuh"

namespace ssmrt::cuda::backward {

struct Chunk {
  int64_t sequence;
  int64_t skipped;  // the tokens of the sequence that the scan meets before it
  int tokens;
};

// Packed sequence b starts at number begin(b) / kLength + b, which needs no sum over the sequences
// before it. That leaves at most one unused number after each, whose chunk has no tokens.
template <int kLength>
struct Chunks {
  const Sequences& sequences;

  SSMRT_INLINE int64_t first_of(int64_t b) const {
    return sequences.offsets ? sequences.offsets[b] / kLength + b
                             : b * ceil_div(sequences.max_length, kLength);
  }
  SSMRT_INLINE int64_t count_of(int64_t b) const { return ceil_div(sequences.length(b), kLength); }

  int64_t numbers() const {
    return sequences.offsets ? sequences.tokens / kLength + sequences.count
                             : first_of(sequences.count);
  }

  __device__ __forceinline__ Chunk operator[](int64_t number) const {
    int64_t b = 0;
    if (sequences.offsets) {
      for (int64_t end = sequences.count; end - b > 1;) {
        const int64_t middle = (b + end) / 2;
        (first_of(middle) <= number ? b : end) = middle;
      }
    } else {
      b = number / first_of(1);
    }
    const int64_t skipped = (number - first_of(b)) * kLength, rest = sequences.length(b) - skipped;
    return {b, skipped, static_cast<int>(max(min(rest, int64_t{kLength}), int64_t{0}))};
  }
};

// Splits a flat index into its coordinates, the fastest first.
struct Coordinates {
  int64_t rest;

  __device__ __forceinline__ int64_t next(int64_t size) {
    const int64_t coordinate = rest % size;
    rest /= size;
    return coordinate;
  }
};

}  // namespace ssmrt::cuda::backward
