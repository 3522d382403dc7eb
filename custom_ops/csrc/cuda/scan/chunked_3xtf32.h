// The chunked SSD scan for fp32. It takes the sequences of kShortestPrefill tokens or more.
#pragma once

#include "cuda/runtime/context.h"
#include "ops/ssd_scan.h"

namespace ssmrt::cuda {

std::optional<Declined> chunked_3xtf32_declines(const SsdScan& op, const Context& context);
bool splitting_3xtf32_suits(const SsdScan& op, const Context& context);
// With `splits`, it divides long sequences into segments until those fill the GPU.
void run_chunked_3xtf32(const SsdScan& op, bool splits, const Context& context);

}  // namespace ssmrt::cuda
