// SSDScan on the sequences that have one token or none. It leaves longer ones alone.
#pragma once

#include "cuda/runtime/context.h"
#include "ops/ssd_scan.h"

namespace ssmrt::cuda {

// `stored` is the type that the pool really holds: fp32, or bf16 in the provider.
std::optional<Declined> ssd_step_declines(const SsdScan& op, DType stored);
void run_ssd_step(const SsdScan& op, DType stored, const Context& context);

}  // namespace ssmrt::cuda
