// Attention as encoders use it: dense, not causal, with heads up to 64 and a few hundred keys.
#pragma once

#include "cuda/attention/problem.cuh"

namespace ssmrt::cuda::attention {

// Why neither kernel could take a problem that the other tensor-core kernels take.
inline std::optional<Declined> short_sequences_decline(const Problem& problem) {
  if (problem.block_table || problem.queries.offsets || problem.causal || problem.window ||
      problem.bias.data || problem.heads != problem.kv_heads || !(problem.scale > 0) ||
      (problem.mask.data && problem.mask.key_stride != 1)) {
    return Declined::kOption;
  }
  if (problem.max_keys == 0) return Declined::kTooSmall;
  if (std::max(problem.head_dim, problem.value_dim) > 64 || problem.max_keys > 512) {
    return Declined::kTooLarge;
  }
  return std::nullopt;
}

void run_split_keys(const Problem& problem, const Context& context);
void run_resident_keys_sm90(const Problem& problem, const Context& context);

}  // namespace ssmrt::cuda::attention
