// SSDScan. Single tokens go to the step kernel, and longer sequences to the chunked scan; the
// recurrent scan takes whatever either declines.
#include "cuda/chunked_scan.cuh"
#include "cuda/kernels.h"
#include "cuda/recurrent_scan.cuh"
#include "cuda/ssd_step.h"

namespace ssmrt::cuda {
namespace {

void run_steps(const SsdScan& op, const Context& context) {
  if (!may_have_steps(op.sequences)) return;
  if (ssd_step_declines(op, DType::kFloat32))
    return run_recurrent_scan(op, 0, kShortestChunked - 1, context);
  run_ssd_step(op, DType::kFloat32, context);
}

std::optional<Declined> chunked_declines(const SsdScan& op, const Context& context) {
  return op.d_state <= 2 * kTileSide ? chunked_scan_declines<2>(op, context)
                                     : chunked_scan_declines<4>(op, context);
}

std::optional<Declined> pipeline_declines(const SsdScan& op, const Context& context) {
  if (!context.device().hopper) return Declined::kArchitecture;
  if (op.d_state > 2 * kTileSide) return Declined::kTooLarge;
  return chunked_declines(op, context);
}

// With nothing beside it on its multiprocessor, a pipeline's filling and draining are not hidden.
// The eight chunks are a guess.
bool pipeline_suits(const SsdScan& op, const Context& context) {
  return op.sequences.max_length >= 8 * kChunkRows ||
         op.sequences.count * op.heads <= context.device().multiprocessors;
}

// Splits sequences until each multiprocessor has kBlocks blocks; 0 leaves them whole.
template <bool kPipelined, int kBlocks>
void run_chunked(const SsdScan& op, const Context& context) {
  const auto run =
      op.d_state <= 2 * kTileSide ? run_chunked_scan<2, SsdScan> : run_chunked_scan<4, SsdScan>;
  run(op, kPipelined, pieces_to_fill(op, context, kBlocks), context);
  run_steps(op, context);
}

constexpr Candidate<SsdScan, Context> kCandidates[] = {
    {"pipelined_split", run_chunked<true, 1>, pipeline_declines, splitting_suits<1>},
    {"pipelined", run_chunked<true, 0>, pipeline_declines, pipeline_suits},
    {"chunked_split", run_chunked<false, 2>, chunked_declines, splitting_suits<2>},
    {"chunked", run_chunked<false, 0>, chunked_declines},
    {"step",
     [](const SsdScan& op, const Context& context) {
       if (op.sequences.max_length >= kShortestChunked) {
         run_recurrent_scan(op, kShortestChunked, op.sequences.max_length, context);
       }
       run_steps(op, context);
     },
     [](const SsdScan& op, const Context&) {
       return may_have_steps(op.sequences) ? ssd_step_declines(op, DType::kFloat32)
                                           : Declined::kTooLarge;
     }},
    {"recurrent", run_recurrent_scan<SsdScan>},
};

}  // namespace

void run(const SsdScan& op, const Context& context) { run_best(kCandidates, op, context); }

}  // namespace ssmrt::cuda
