// The parts of a scan's candidate list that are the same for every recurrence.
//
// A batch may mix prefill and decode. The pipelined and chunked kernels take the sequences of
// kShortestPrefill tokens or more, and run_decodes() then takes the rest.
#pragma once

#include "cuda/kernels.h"
#include "cuda/scan/chunked_sm80/scan.cuh"
#include "cuda/scan/decode/decode.h"
#include "cuda/scan/pipelined_sm90/scan.cuh"
#include "cuda/scan/recurrent/scan.cuh"

namespace ssmrt::cuda {

template <class Op>
void run_decodes(const Op& op, const Context& context) {
  if (!may_have_decodes(op.sequences)) return;
  if (decode_declines(op)) return run_recurrent_scan(op, 0, kShortestPrefill - 1, context);
  run_decode(op, context);
}

// The candidate "step": the decode kernel, with the recurrent scan for any longer sequences.
template <class Op>
void run_step(const Op& op, const Context& context) {
  if (op.sequences.max_length >= kShortestPrefill) {
    run_recurrent_scan(op, kShortestPrefill, op.sequences.max_length, context);
  }
  run_decode(op, context);
}

template <class Op>
std::optional<Declined> step_declines(const Op& op, const Context&) {
  return may_have_decodes(op.sequences) ? decode_declines(op) : Declined::kTooLarge;
}

}  // namespace ssmrt::cuda
