// The bucket of a problem: those that share one are taken to have the same best kernel. Sizes that
// a model fixes count exactly, and those that vary from call to call by the next power of two.
#pragma once

#include <string>

#include "cpu/kernels.h"

namespace ssmrt::tune {

std::string bucket(const Attention& op);
std::string bucket(const CachedAttention& op);
std::string bucket(const CausalConv1d& op);
std::string bucket(const DepthwiseConv& op);
std::string bucket(const Mamba3Scan& op);
std::string bucket(const Moe& op);
std::string bucket(const QuantizedEmbedding& op);
std::string bucket(const QuantizedLinear& op);
std::string bucket(const RmsNorm& op);
std::string bucket(const SelectiveScan& op);
std::string bucket(const SsdScan& op);

}  // namespace ssmrt::tune
