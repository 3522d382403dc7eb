// Choosing among candidates for a kernel that a compiled graph calls directly, and not as an op.
#pragma once

#include "cuda/runtime/stream.h"
#include "cuda/runtime/timer.h"
#include "tune/tuner.h"

namespace ssmrt::cuda {

// Runs the best candidate. While tuning, it first times them all as a compiled graph runs them: in
// a CUDA graph, with PDL. redirect(outputs) returns the problem with its outputs in that memory.
template <class Op, size_t kCount, class Redirect>
void run_tuned(const char* name, const Candidate<Op, Context> (&candidates)[kCount], const Op& op,
               DType type, std::function<std::string()> bucket, const Redirect& redirect,
               const Context& caller) {
  const auto measure = [&] {
    const Stream stream;  // the caller's may be one that cannot be captured
    Context context = stream.context();
    context.cublaslt = caller.cublaslt;
    context.overlaps = true;
    GraphTimer timer(context);
    const auto bind = [&](tune::ScratchOutputs& outputs) -> tune::BoundProblem {
      return [&, problem = redirect(outputs)](Chooser& chooser) {
        context.start(chooser);
        run_best(candidates, problem, context);
      };
    };
    return tune::measure_candidates(bind, type, false, timer);
  };
  Timer timer(caller);
  tune::Tuner tuner(name, std::move(bucket), timer);
  if (tune::Tuner::tunes()) {
    tuner.tune([&]() -> std::vector<tune::Timing> {
      check(cudaStreamSynchronize(caller.stream()), "computing the inputs to tune on");
      try {
        return measure();
      } catch (const std::runtime_error&) {
        return {};  // the memory ran out, or a capture was invalidated; the heuristic still serves
      }
    });
  }
  run_best(candidates, op, caller, tuner);
}

}  // namespace ssmrt::cuda
