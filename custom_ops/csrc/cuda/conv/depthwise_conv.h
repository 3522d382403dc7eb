#pragma once

#include "cuda/runtime/context.h"
#include "ops/depthwise_conv.h"

namespace ssmrt::cuda {

// run(), for a caller whose context has no chooser for this op.
void run_tuned(const DepthwiseConv& op, const Context& context);

}  // namespace ssmrt::cuda
