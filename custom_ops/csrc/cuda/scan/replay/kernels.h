// The kernels that run an op's short sequences on its ring (core/ring.h).
#pragma once

#include "cuda/runtime/context.h"
#include "ops/replay.h"

namespace ssmrt::cuda {

#define SSMRT_DECLARE(Op) void run(const Replay<Op>& problem, const Context& context);
SSMRT_RING_OPS(SSMRT_DECLARE)
#undef SSMRT_DECLARE

namespace replay {

// `run_step` takes one token of each sequence, and `run_tokens` any problem.
#define SSMRT_DECLARE(Op)                                                                   \
  std::optional<Declined> step_declines(const Replay<Op>& problem, const Context& context); \
  void run_step(const Replay<Op>& problem, const Context& context);                         \
  void run_tokens(const Replay<Op>& problem, const Context& context);
SSMRT_DECLARE(GatedDeltaRule)
SSMRT_DECLARE(Mamba3Scan)
SSMRT_DECLARE(SsdScan)
#undef SSMRT_DECLARE

void run_tokens(const Replay<SelectiveScan>& problem, const Context& context);

}  // namespace replay
}  // namespace ssmrt::cuda
