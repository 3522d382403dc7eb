// The candidates of Mamba3Scan.
#include "cuda/scan/candidates.cuh"

namespace ssmrt::cuda {
namespace {

constexpr int kSlabs = kMostRotaryState / kTileSide;

std::optional<Declined> chunked_declines(const Mamba3Scan& op, const Context& context) {
  if (const auto declined = chunked_scan_declines<kSlabs>(op, context)) return declined;
  // The norm, k_state and x_state need a whole head in one block.
  if (op.head_dim > kTileSide || op.rank > kMostChunkedRanks) return Declined::kTooLarge;
  if (op.d_state % 16 || op.pairs % 8) return Declined::kShape;
  if (!rows_aligned(16, op.type, op.angles)) return Declined::kAlignment;
  return std::nullopt;
}

// Splits sequences until each SM has kBlocks blocks; 0 leaves them whole.
template <int kBlocks>
void run_chunked(const Mamba3Scan& op, const Context& context) {
  run_chunked_scan<kSlabs>(op, splits_to_fill(op, context, kBlocks), context);
  run_decodes(op, context);
}

// Only the published layouts: SISO rotates neighbours, and MIMO the halves of a state of 128.
std::optional<Declined> pipelined_declines(const Mamba3Scan& op, const Context& context) {
  if (const auto declined = pipelined::declines(op, context)) return declined;
  if (op.head_dim > kTileSide || op.rank > kMostChunkedRanks || op.pairs > pipelined::kMostPairs) {
    return Declined::kTooLarge;
  }
  if (op.rank == 2 || op.interleaved != (op.rank == 1)) return Declined::kOption;
  if (op.rank == 1 && op.mimo_x) return Declined::kOption;
  if (op.rank > 1 && op.d_state != 2 * kTileSide) return Declined::kShape;
  return std::nullopt;
}

void run_pipelined(const Mamba3Scan& op, const Context& context) {
  if (op.rank == 1) {
    pipelined::run<0>(op, 1, context);
  } else {
    pipelined::run<2>(op, 1, context);
  }
  run_decodes(op, context);
}

// The pipelined kernel cannot split a Mamba-3 sequence, so it loses when the chunked one can split
// it many times. The limit of 16 has not been measured.
bool pipelined_suits(const Mamba3Scan& op, const Context& context) {
  return pipelined::suits(op, context) && splits_to_fill(op, context, 2) < 16;
}

constexpr Candidate<Mamba3Scan, Context> kCandidates[] = {
    {"pipelined", run_pipelined, pipelined_declines, pipelined_suits},
    {"chunked_split", run_chunked<2>, chunked_declines, splitting_suits<2>},
    {"chunked", run_chunked<0>, chunked_declines},
    {"step", run_step<Mamba3Scan>, step_declines<Mamba3Scan>},
    {"recurrent", run_recurrent_scan<Mamba3Scan>},
};

}  // namespace

void run(const Mamba3Scan& op, const Context& context) { run_best(kCandidates, op, context); }

}  // namespace ssmrt::cuda
