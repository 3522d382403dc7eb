// Places a program's temporaries in one block of memory.
#pragma once

#include <vector>

#include "compiler/ir.h"

namespace ssmrt::graph {

struct OutOfMemory : std::runtime_error {
  OutOfMemory(const std::string& purpose, double bytes);
};

inline constexpr int64_t kAlignment = 256;

inline int64_t aligned_size(int64_t bytes) {
  return (bytes + kAlignment - 1) / kAlignment * kAlignment;
}

// The power of two, at least 1, that a count is planned for.
int64_t bucket_of(int64_t count);

struct Layout {
  std::vector<int64_t> offsets;  // in bytes, for each buffer
  int64_t bytes = 0;
};

struct Lifetime {
  size_t buffer;
  int first, last;  // steps
  double bytes;
};

// Two buffers may share memory if their lifetimes do not overlap. Those without one get offset 0.
Layout plan_arena(std::vector<Lifetime> lifetimes, size_t buffer_count);
// For a language model. `rows` has a count for each input of the graph.
Layout plan_arena(const Program& program, const std::vector<int64_t>& rows);

}  // namespace ssmrt::graph
