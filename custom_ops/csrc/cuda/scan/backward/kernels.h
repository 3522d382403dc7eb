// The entry points of the scans' backward passes. Arguments arrive validated, but may be empty.
// Every sum is taken in a fixed order, so a call repeats bit for bit on the same model of GPU.
#pragma once

#include "cuda/runtime/context.h"
#include "ops/scan_backward.h"

namespace ssmrt::cuda::backward {

struct Resources {
  const Context& context;
  Chooser* chooser;  // for run_best
  ScratchAllocator& allocator;

  template <class T>
  T* borrow(int64_t count) const {
    return static_cast<T*>(allocator.allocate_scratch(count * sizeof(T)));
  }
};

void run(const Backward<SelectiveScan>& op, const Resources& resources);
void run(const Backward<SsdScan>& op, const Resources& resources);

}  // namespace ssmrt::cuda::backward
