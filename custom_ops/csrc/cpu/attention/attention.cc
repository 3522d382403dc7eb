#include "cpu/attention/flash.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

void attention(const Attention& op, const Context& context) {
  AttentionProblem problem{op.type,
                           op.heads,
                           {op.type, op.q},
                           {op.type, op.k},
                           {op.type, op.v},
                           {op.type, op.y, op.heads.count * op.heads.value_dim},
                           op.mask,
                           op.bias,
                           op.causal,
                           0,
                           {}};
  for (int64_t b = 0; b < op.queries.count; ++b) {
    const int64_t queries = op.queries.length(b), keys = op.keys.length(b);
    problem.sequences.push_back({op.queries.begin(b), queries, keys,
                                 op.align_end ? keys - queries : 0, op.keys.begin(b), nullptr});
  }
  attend(problem, context);
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
