// A GPU as a device of SsmrtExecutionProvider.
#pragma once

#include "executor/device.h"

namespace ssmrt::cuda {

// Touches the GPU only when it is first used.
std::unique_ptr<graph::Device> make_device(int ordinal);

}  // namespace ssmrt::cuda
