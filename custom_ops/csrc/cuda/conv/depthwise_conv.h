#pragma once

#include "cuda/runtime/context.h"
#include "ops/depthwise_conv.h"

namespace ssmrt::cuda {

// For a kernel that runs the op as a part of its own work.
void run(const DepthwiseConv& op, Chooser& chooser, const Context& context);

}  // namespace ssmrt::cuda
