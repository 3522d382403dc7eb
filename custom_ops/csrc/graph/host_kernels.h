// Linear and Pointwise for the host device. They are plain loops: this device is there to prove
// the compiler, and the `cpu` device is the fast way to use a processor.
#pragma once

#include "cpu/kernels.h"
#include "graph/kernels.h"

namespace ssmrt::graph {

void run_on_host(const Linear& layer, const cpu::Context& context);
void run_on_host(const Pointwise& map, const cpu::Context& context);

}  // namespace ssmrt::graph
