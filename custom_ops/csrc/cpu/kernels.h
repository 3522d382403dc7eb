// The CPU kernels' entry points. Arguments arrive validated, with at least one output element.
#pragma once

#include <cstddef>

#include "ops/all_ops.h"
#include "ops/gemm.h"
#include "ops/replay.h"
#include "ops/sampling.h"
#include "ops/scan_backward.h"
#include "tune/candidate.h"

namespace ssmrt::cpu {

// The host's thread pool.
struct Context {
  // Runs task(data, 0) to task(data, count - 1), on the calling thread too, and returns when all
  // have ended. If a task throws, the exception is rethrown here.
  void (*parallel_for)(const void* pool, size_t count, void (*task)(void* data, size_t index),
                       void* data);
  const void* pool;
  int threads;  // the pool's size as far as the host tells it: a hint for dividing the work
  Chooser* chooser = nullptr;  // for run_best; the registry sets it
};

// The instruction set whose kernels run: "scalar", "avx2", "avx512" or "neon".
const char* simd_level();

// One token of one sequence, after the entries of its ring. The state is only read, unless
// `writes`.
struct DeferredSsdStep {
  struct Token {
    Rows x, dt, B;
  };

  SsdScan op;
  Token tokens[kRingTokens + 1];  // oldest first, each in its row 0; the last is the op's own
  int count;
  bool writes;
};

// Every op, and the kernels that are not ops of a model file.
#define SSMRT_CPU_KERNELS(X)                          \
  SSMRT_OPS(X)                                        \
  X(DeferredSsdStep, deferred_ssd_step)               \
  X(Gemm, linear)                                     \
  X(Pointwise, pointwise)                             \
  X(Sampling, sample)                                 \
  X(Backward<SelectiveScan>, selective_scan_backward) \
  X(Backward<SsdScan>, ssd_scan_backward)

#define SSMRT_DECLARE(Op, kernel) void run(const Op& op, const Context& context);
SSMRT_CPU_KERNELS(SSMRT_DECLARE)
#undef SSMRT_DECLARE

#define SSMRT_DECLARE(Op) void run(const Replay<Op>& problem, const Context& context);
SSMRT_RING_OPS(SSMRT_DECLARE)
#undef SSMRT_DECLARE

}  // namespace ssmrt::cpu
