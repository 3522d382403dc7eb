// The candidates of GatedDeltaRule.
#include "cuda/kernels.h"
#include "cuda/scan/delta/kernels.h"
#include "cuda/scan/prefill_or_decode.h"

namespace ssmrt::cuda {
namespace {

std::optional<Declined> sm90_declines(const GatedDeltaRule& op, const Context& context) {
  return context.device().hopper ? delta::chunked_declines(op, context) : Declined::kArchitecture;
}

// Two launches and a whole chunk cost as much as this many recurrent steps.
bool chunks_suit(const GatedDeltaRule& op, const Context&) { return op.sequences.max_length > 16; }

bool splitting_suits(const GatedDeltaRule& op, const Context& context) {
  return op.sequences.max_length >= 512 && delta::splits_to_fill(op, context) > 1;
}

void run_with_decodes(const GatedDeltaRule& op, bool wgmma, int splits, const Context& context) {
  delta::run_chunked(op, wgmma, splits, context);
  if (may_have_decodes(op.sequences)) delta::run_recurrent(op, {0, kShortestPrefill - 1}, context);
}

template <bool kWgmma>
void run_chunked(const GatedDeltaRule& op, const Context& context) {
  run_with_decodes(op, kWgmma, 1, context);
}

void run_split(const GatedDeltaRule& op, const Context& context) {
  run_with_decodes(op, context.device().hopper, delta::splits_to_fill(op, context), context);
}

void run_recurrent(const GatedDeltaRule& op, const Context& context) {
  delta::run_recurrent(op, {0, op.sequences.max_length}, context);
}

constexpr Candidate<GatedDeltaRule, Context> kCandidates[] = {
    {"chunked_split", run_split, delta::chunked_declines, splitting_suits},
    {"chunked_sm90", run_chunked<true>, sm90_declines, chunks_suit},
    {"chunked_sm80", run_chunked<false>, delta::chunked_declines, chunks_suit},
    {"recurrent", run_recurrent, delta::recurrent_declines},
    {"general", delta::run_generic},
};

}  // namespace

void run(const GatedDeltaRule& op, const Context& context) { run_best(kCandidates, op, context); }

}  // namespace ssmrt::cuda
