// The experts' grouped GEMM for Hopper.
#pragma once

#include "cuda/gemm/grouped.cuh"
#include "ops/moe.h"

namespace ssmrt::cuda::moe {

inline constexpr int kSm90GroupRows = 192;

std::optional<Declined> grouped_sm90_declines(const Moe& op, const Context& context);
void run_grouped_sm90(const GroupedGemm& gemm, DType type, const Context& context);

}  // namespace ssmrt::cuda::moe
