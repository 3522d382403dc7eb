// Named rules that merge steps. The result is the same, apart from the roundings that are left out.
#pragma once

#include <map>
#include <set>
#include <string>

#include "compiler/ir.h"

namespace ssmrt::graph {

// With few tokens a step costs its launch, so work moves into our matrix-vector kernel. With many,
// products go to a library, which takes them only plain. Some rules pay only on a GPU.
enum class Stage { kAny, kGpuFirst, kFew, kGpuMany, kGpuLast };

using RuleCounts = std::map<std::string, int>;

std::vector<std::string> rule_names();

// Applies the rules of `stage`, other than those in `without`, and adds their matches to
// `counts`.
void fuse(Program& program, Stage stage, const std::set<std::string>& without, RuleCounts& counts);

}  // namespace ssmrt::graph
