// The candidates of SSDScan, the Mamba-2 scan.
#include "cuda/scan/candidates.cuh"
#include "cuda/scan/chunked_3xtf32.h"

namespace ssmrt::cuda {
namespace {

std::optional<Declined> chunked_declines(const SsdScan& op, const Context& context) {
  return op.d_state <= 2 * kTileSide ? chunked_scan_declines<2>(op, context)
                                     : chunked_scan_declines<4>(op, context);
}

// Splits sequences until each SM has kBlocks blocks; 0 leaves them whole.
template <int kBlocks>
void run_chunked(const SsdScan& op, const Context& context) {
  const auto run =
      op.d_state <= 2 * kTileSide ? run_chunked_scan<2, SsdScan> : run_chunked_scan<4, SsdScan>;
  run(op, splits_to_fill(op, context, kBlocks), context);
  run_decodes(op, context);
}

template <bool kSplit>
void run_pipelined(const SsdScan& op, const Context& context) {
  pipelined::run<0>(op, kSplit ? pipelined::splits_to_fill(op, context) : 1, context);
  run_decodes(op, context);
}

template <bool kSplit>
void run_3xtf32(const SsdScan& op, const Context& context) {
  run_chunked_3xtf32(op, kSplit, context);
  run_decodes(op, context);
}

constexpr Candidate<SsdScan, Context> kCandidates[] = {
    {"pipelined_split", run_pipelined<true>, pipelined::declines<SsdScan>,
     pipelined::splitting_suits},
    {"pipelined", run_pipelined<false>, pipelined::declines<SsdScan>, pipelined::suits<SsdScan>},
    {"chunked_split", run_chunked<2>, chunked_declines, splitting_suits<2>},
    {"chunked", run_chunked<0>, chunked_declines},
    {"chunked_3xtf32_split", run_3xtf32<true>, chunked_3xtf32_declines, splitting_3xtf32_suits},
    {"chunked_3xtf32", run_3xtf32<false>, chunked_3xtf32_declines},
    {"step", run_step<SsdScan>, step_declines<SsdScan>},
    {"recurrent", run_recurrent_scan<SsdScan>},
};

}  // namespace

void run(const SsdScan& op, const Context& context) { run_best(kCandidates, op, context); }

}  // namespace ssmrt::cuda
