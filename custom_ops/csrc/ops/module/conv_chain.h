// Convolutions of which each computes the next one's x, which nothing else reads. Only the CPU has
// a kernel for this. It need not store any y but the last.
#pragma once

#include <vector>

#include "ops/module/conv.h"

namespace ssmrt {

struct ConvChain {
  const std::vector<Conv>& producers;  // without norms or input scales
  const Conv& last;
};

}  // namespace ssmrt
