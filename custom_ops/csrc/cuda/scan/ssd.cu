// SSDScan. Single tokens go to the step kernel, and longer sequences to the pipelined or the
// chunked scan; the recurrent scan takes whatever those decline.
#include "cuda/kernels.h"
#include "cuda/scan/chunked_sm80/scan.cuh"
#include "cuda/scan/decode/ssd.h"
#include "cuda/scan/pipelined_sm90/scan.cuh"
#include "cuda/scan/recurrent/scan.cuh"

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

// Splits sequences until each multiprocessor has kBlocks blocks; 0 leaves them whole.
template <int kBlocks>
void run_chunked(const SsdScan& op, const Context& context) {
  const auto run =
      op.d_state <= 2 * kTileSide ? run_chunked_scan<2, SsdScan> : run_chunked_scan<4, SsdScan>;
  run(op, pieces_to_fill(op, context, kBlocks), context);
  run_steps(op, context);
}

template <bool kSplit>
void run_pipelined(const SsdScan& op, const Context& context) {
  pipeline::run<0>(op, kSplit ? pipeline::pieces_to_fill(op, context) : 1, context);
  run_steps(op, context);
}

constexpr Candidate<SsdScan, Context> kCandidates[] = {
    {"pipelined_split", run_pipelined<true>, pipeline::declines<SsdScan>,
     pipeline::splitting_suits},
    {"pipelined", run_pipelined<false>, pipeline::declines<SsdScan>, pipeline::suits<SsdScan>},
    {"chunked_split", run_chunked<2>, chunked_declines, splitting_suits<2>},
    {"chunked", run_chunked<0>, chunked_declines},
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

bool run_pipelined_on_bf16(const SsdScan& op, const Context& context) {
  if (pipeline::declines(op, context) || !pipeline::suits(op, context) ||
      ssd_step_declines(op, DType::kBFloat16)) {
    return false;
  }
  pipeline::run<0>(op, pipeline::pieces_to_fill(op, context), context, DType::kBFloat16);
  if (may_have_steps(op.sequences)) run_ssd_step(op, DType::kBFloat16, context);
  return true;
}

}  // namespace ssmrt::cuda
