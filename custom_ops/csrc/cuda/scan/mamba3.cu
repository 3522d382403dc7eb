// Mamba3Scan. Single tokens go to the step kernel, and longer sequences to the pipelined or the
// chunked scan; the recurrent scan takes whatever those decline.
#include "cuda/kernels.h"
#include "cuda/scan/chunked_sm80/scan.cuh"
#include "cuda/scan/decode/mamba3.cuh"
#include "cuda/scan/pipelined_sm90/scan.cuh"
#include "cuda/scan/recurrent/scan.cuh"

namespace ssmrt::cuda {
namespace {

constexpr int kSlabs = kMostRotatedState / kTileSide;

std::optional<Declined> step_declines(const Mamba3Scan& op, const Context&) {
  if (!may_have_steps(op.sequences) || op.head_dim > kStepHeadDim || op.d_state > kStepState ||
      op.rank > kStepRanks || op.sequences.count * op.heads > INT32_MAX / kStepRanks) {
    return Declined::kTooLarge;
  }
  if (op.d_state % 4) return Declined::kShape;
  if (!aligned(16, op.state.in, op.state.out)) return Declined::kAlignment;
  return std::nullopt;
}

void run_steps(const Mamba3Scan& op, const Context& context) {
  if (!may_have_steps(op.sequences)) return;
  if (step_declines(op, context)) return run_recurrent_scan(op, 0, kShortestChunked - 1, context);
  with_type(op.type, [&](auto type) {
    launch(mamba3_step<decltype(type)>, op.sequences.count * op.heads, kMamba3StepThreads, 0,
           context, op);
  });
}

std::optional<Declined> chunked_declines(const Mamba3Scan& op, const Context& context) {
  if (const auto declined = chunked_scan_declines<kSlabs>(op, context)) return declined;
  // The norm and the carried states need a whole head in one block.
  if (op.head_dim > kTileSide || op.rank > kMostChunkedRanks) return Declined::kTooLarge;
  if (op.d_state % 16 || op.pairs % 8) return Declined::kShape;
  if (!rows_aligned(16, op.type, op.angles)) {
    return Declined::kAlignment;
  }
  return std::nullopt;
}

// Splits sequences until each multiprocessor has kBlocks blocks; 0 leaves them whole.
template <int kBlocks>
void run_chunked(const Mamba3Scan& op, const Context& context) {
  run_chunked_scan<kSlabs>(op, pieces_to_fill(op, context, kBlocks), context);
  run_steps(op, context);
}

// Only the published layouts: SISO turns neighbours, and MIMO the two halves of a state of 128.
std::optional<Declined> pipeline_declines(const Mamba3Scan& op, const Context& context) {
  if (const auto declined = pipeline::declines(op, context)) return declined;
  if (op.head_dim > kTileSide || op.rank > kMostChunkedRanks || op.pairs > pipeline::kMostPairs) {
    return Declined::kTooLarge;
  }
  if (op.rank == 2 || op.interleaved != (op.rank == 1)) return Declined::kOption;
  if (op.rank == 1 && op.mimo_x) return Declined::kOption;
  if (op.rank > 1 && op.d_state != 2 * kTileSide) return Declined::kShape;
  return std::nullopt;
}

void run_pipelined(const Mamba3Scan& op, const Context& context) {
  if (op.rank == 1) {
    pipeline::run<0>(op, 1, context);
  } else {
    pipeline::run<2>(op, 1, context);
  }
  run_steps(op, context);
}

// The pipeline does not split Mamba-3, so it loses to segments that are many times shorter.
// The limit is a guess.
bool pipeline_suits(const Mamba3Scan& op, const Context& context) {
  return pipeline::suits(op, context) && pieces_to_fill(op, context, 2) < 16;
}

constexpr Candidate<Mamba3Scan, Context> kCandidates[] = {
    {"pipelined", run_pipelined, pipeline_declines, pipeline_suits},
    {"chunked_split", run_chunked<2>, chunked_declines, splitting_suits<2>},
    {"chunked", run_chunked<0>, chunked_declines},
    {"step",
     [](const Mamba3Scan& op, const Context& context) {
       if (op.sequences.max_length >= kShortestChunked) {
         run_recurrent_scan(op, kShortestChunked, op.sequences.max_length, context);
       }
       run_steps(op, context);
     },
     step_declines},
    {"recurrent", run_recurrent_scan<Mamba3Scan>},
};

}  // namespace

void run(const Mamba3Scan& op, const Context& context) { run_best(kCandidates, op, context); }

}  // namespace ssmrt::cuda
