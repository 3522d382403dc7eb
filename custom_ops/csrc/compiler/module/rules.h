// The order in which a module's rewrites and fusions run, and their names.
#pragma once

#include "compiler/module/operators.h"

namespace ssmrt::module {

std::vector<std::string> rule_names();

void rewrite(Graph& graph, const Rules& rules);
// Also drops the steps whose results nothing reads.
void fuse(Program& program, const Rules& rules);

}  // namespace ssmrt::module
