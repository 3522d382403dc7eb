// Named rules that fuse steps. A fused step gives the same result, except that it rounds less
// often.
#pragma once

#include <map>
#include <set>
#include <string>

#include "compiler/ir.h"

namespace ssmrt::graph {

// When a rule applies. With few tokens, launches dominate the time, so work is fused into the GEMV
// kernel (kFew). With many, GEMMs go to cuBLASLt, which takes no prologue or epilogue of ours. The
// kGpu stages pay only on a GPU: before kFew, in its place for many tokens, and last of all.
enum class Stage { kAny, kGpuFirst, kFew, kGpuMany, kGpuLast };

using RuleCounts = std::map<std::string, int>;

std::vector<std::string> rule_names();

// Applies the rules of `stage`, other than those in `without`, and adds their matches to
// `counts`.
void fuse(Program& program, Stage stage, const std::set<std::string>& without, RuleCounts& counts);

}  // namespace ssmrt::graph
