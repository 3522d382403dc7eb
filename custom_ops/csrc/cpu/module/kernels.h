// The CPU kernels of compiled modules. Their arguments are defined in ops/module/.
#pragma once

#include <vector>

#include "cpu/kernels.h"

#define SSMRT_CPU_MODULE_KERNELS(X) \
  X(BatchedGemm, batched_gemm)      \
  X(Conv, conv)                     \
  X(ConvChain, conv_chain)          \
  X(Elementwise, elementwise)       \
  X(Gather, gather)                 \
  X(Interpolate, interpolate)       \
  X(LayerNorm, layer_norm)          \
  X(Pool, pool)                     \
  X(Reduce, reduce)                 \
  X(Softmax, softmax)

namespace ssmrt {

#define SSMRT_DECLARE(Op, kernel) struct Op;
SSMRT_CPU_MODULE_KERNELS(SSMRT_DECLARE)
#undef SSMRT_DECLARE
struct Filter;

}  // namespace ssmrt

namespace ssmrt::cpu {

#define SSMRT_DECLARE(Op, kernel) void run(const Op& op, const Context& context);
SSMRT_CPU_MODULE_KERNELS(SSMRT_DECLARE)
#undef SSMRT_DECLARE

// The weights as this processor's kernels read them. Conv::packed should be a copy that starts on a
// cache line, or most loads of weights will straddle two.
std::vector<char> pack(const Filter& filter);

}  // namespace ssmrt::cpu
