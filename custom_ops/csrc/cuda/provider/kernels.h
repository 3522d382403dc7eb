// The provider's own kernels, on the terms of cuda/kernels.h.
#pragma once

#include "cuda/context.h"
#include "ops/fused.h"

namespace ssmrt::cuda {

// Takes any layer, but reads the weights again for every four rows.
void run(const Linear& layer, const Context& context);
void run(const Pointwise& map, const Context& context);

}  // namespace ssmrt::cuda
