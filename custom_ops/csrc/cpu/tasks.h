// Dividing a kernel's work among the host's threads.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cpu/kernels.h"

namespace ssmrt::cpu {

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
  // Converts a range of blocks to the range of their elements, of which there are `limit` in all.
  Range scaled(int64_t block, int64_t limit) const {
    return {begin * block, std::min(end * block, limit)};
  }
};

// `units` in `parts` nearly equal runs.
struct Split {
  int64_t units, parts;
  Range operator[](int64_t part) const {
    return {part * units / parts, (part + 1) * units / parts};
  }
};

// The threads worth waking for about `operations` multiply-adds.
int64_t useful_threads(const Context& context, double operations);

// Splits `units` into runs of at most `most`. The caller repeats that split `repeats` times, so it
// splits further until all those runs divide evenly among the threads.
Split split_evenly(int64_t units, int64_t most, int64_t repeats, int64_t threads);

// How many sequences of the longest length the tokens amount to.
int64_t full_sequences(const Sequences& sequences);

void run_tasks(const Context& context, int64_t threads, int64_t count,
               void (*task)(const void* data, int64_t index), const void* data);

// Runs task(0) to task(count - 1) with denormals flushed to zero, on the pool unless `threads`
// is 1.
template <class Task>
void parallel_for(const Context& context, int64_t threads, int64_t count, const Task& task) {
  const auto call = [](const void* data, int64_t index) {
    (*static_cast<const Task*>(data))(index);
  };
  run_tasks(context, threads, count, call, &task);
}

}  // namespace ssmrt::cpu
