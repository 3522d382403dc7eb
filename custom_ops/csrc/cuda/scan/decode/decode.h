// The scans on the sequences that have one token or none. They leave longer ones alone.
#pragma once

#include "cuda/runtime/context.h"
#include "ops/mamba3_scan.h"
#include "ops/ssd_scan.h"

namespace ssmrt::cuda {

std::optional<Declined> decode_declines(const Mamba3Scan& op);
std::optional<Declined> decode_declines(const SsdScan& op);
void run_decode(const Mamba3Scan& op, const Context& context);
void run_decode(const SsdScan& op, const Context& context);

}  // namespace ssmrt::cuda
