// The kernels of GatedDeltaRule. Those that take `Lengths` leave other sequences alone.
#pragma once

#include "cuda/runtime/context.h"
#include "ops/gated_delta_rule.h"

namespace ssmrt::cuda::delta {

struct Lengths {
  int64_t shortest, longest;

  SSMRT_INLINE bool has(int64_t length) const { return shortest <= length && length <= longest; }
};

// Tensor cores, on the sequences of kShortestPrefill tokens or more: with wgmma, or with mma.sync.
std::optional<Declined> chunked_declines(const GatedDeltaRule& op, const Context& context);
void run_chunked(const GatedDeltaRule& op, bool wgmma, int splits, const Context& context);
// How many blocks can share each sequence before the GPU is full.
int splits_to_fill(const GatedDeltaRule& op, const Context& context);

// Token by token in fp32, with the state in registers. This is also the decode step.
std::optional<Declined> recurrent_declines(const GatedDeltaRule& op, const Context& context);
void run_recurrent(const GatedDeltaRule& op, Lengths lengths, const Context& context);

// Token by token, for any size and alignment.
void run_generic(const GatedDeltaRule& op, const Context& context);

}  // namespace ssmrt::cuda::delta
