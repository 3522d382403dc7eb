// The CUDA kernels' entry points. Arguments arrive validated, with at least one output element, and
// the context's device is current. A kernel only enqueues work, and throws if a launch fails.
#pragma once

#include "cuda/runtime/context.h"
#include "ops/all_ops.h"
#include "ops/gemm.h"

namespace ssmrt {
struct BatchUpload;
struct Sampling;
}  // namespace ssmrt

namespace ssmrt::cuda {

#define SSMRT_DECLARE(Op, kernel) void run(const Op& op, const Context& context);
SSMRT_OPS(SSMRT_DECLARE)
#undef SSMRT_DECLARE

// The kernels that only compiled graphs use.
Fused run(const Gemm& gemm, const Context& context);
void run(const Pointwise& map, const Context& context);
void run(const BatchUpload& upload, const Context& context);
void run(const Sampling& sampling, const Context& context);

}  // namespace ssmrt::cuda
