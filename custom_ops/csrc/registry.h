// Every op, with the way to run it on each device. The hosts know ops only through this table.
#pragma once

#include <functional>
#include <vector>

#include "core/call.h"

namespace ssmrt {
namespace cpu {
struct Context;
}
namespace cuda {
class Context;
}

using BoundKernel = std::function<void(const cpu::Context& context)>;

struct RegisteredOp {
  const Schema& schema;
  void (*run_on_cpu)(Call& call, const cpu::Context& context);
  void (*run_on_cuda)(Call& call, cuda::Context& context);  // null in a build without CUDA
  // Only validates the call. The result runs it on the CPU, with the arguments as they are now.
  BoundKernel (*bind)(Call& call, DeviceMemory& memory) = nullptr;
};

const std::vector<RegisteredOp>& registered_ops();

// Backward passes. Only the C interface runs them. On a GPU, the call must also be a
// ScratchAllocator.
const std::vector<RegisteredOp>& backward_ops();

}  // namespace ssmrt
