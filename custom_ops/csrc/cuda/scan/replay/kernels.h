// The kernels that run an op's short sequences on its ring (core/ring.h).
#pragma once

#include "cuda/runtime/context.h"
#include "ops/replay.h"

namespace ssmrt::cuda {

#define SSMRT_DECLARE(Problem, kernel) void run(const Problem& problem, const Context& context);
SSMRT_REPLAYS(SSMRT_DECLARE)
#undef SSMRT_DECLARE

}  // namespace ssmrt::cuda
