// Attention for encoders' short sequences, whose keys and values all fit shared memory.
#pragma once

#include "cuda/attention/problem.cuh"

namespace ssmrt::cuda::attention {

std::optional<Declined> resident_keys_declines(const Problem& problem, const Context& context);
void run_resident_keys(const Problem& problem, const Context& context);

}  // namespace ssmrt::cuda::attention
