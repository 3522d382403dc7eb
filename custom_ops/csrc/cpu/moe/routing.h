// Which tokens each expert of a MoE takes. Plain code, shared by every instruction set.
#pragma once

#include <vector>

#include "cpu/tasks.h"

namespace ssmrt::cpu {

struct Assignment {
  int64_t expert, token;
  float weight;
};

// The `top_k` assignments of each of `tokens`, ordered by expert and then by token.
std::vector<Assignment> route(const Moe& op, Range tokens, const Context& context);

}  // namespace ssmrt::cpu
