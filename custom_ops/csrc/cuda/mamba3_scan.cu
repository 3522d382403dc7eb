// Mamba3Scan. The chunked scan takes the sequences of two or more tokens; the recurrent scan takes
// single tokens, and whatever the chunked scan declines.
#include "cuda/chunked_scan.cuh"
#include "cuda/kernels.h"
#include "cuda/recurrent_scan.cuh"

namespace ssmrt::cuda {
namespace {

constexpr int kSlabs = kMostRotatedState / kTileSide;

std::optional<Declined> chunked_declines(const Mamba3Scan& op, const Context& context) {
  if (const auto declined = chunked_scan_declines<kSlabs>(op, context)) return declined;
  // The norm and the carried states need a whole head in one block.
  if (op.head_dim > kTileSide || op.rank > kMostChunkedRanks) return Declined::kTooLarge;
  if (op.d_state % 16 || op.pairs % 8) return Declined::kShape;
  if (!rows_aligned(16, op.type, op.angles) || !aligned(16, op.mimo_z, op.mimo_o, op.norm_weight)) {
    return Declined::kAlignment;
  }
  return std::nullopt;
}

// Splits sequences until each multiprocessor has kBlocks blocks; 0 leaves them whole.
template <int kBlocks>
void run_chunked(const Mamba3Scan& op, const Context& context) {
  run_chunked_scan<kSlabs>(op, pieces_to_fill(op, context, kBlocks), context);
  if (may_have_steps(op.sequences)) run_recurrent_scan(op, 0, kShortestChunked - 1, context);
}

constexpr Candidate<Mamba3Scan, Context> kCandidates[] = {
    {"chunked_split", run_chunked<2>, chunked_declines, splitting_suits},
    {"chunked", run_chunked<0>, chunked_declines},
    {"recurrent", run_recurrent_scan<Mamba3Scan>},
};

}  // namespace

void run(const Mamba3Scan& op, const Context& context) { run_best(kCandidates, op, context); }

}  // namespace ssmrt::cuda
