// Times a convolution's candidates as a compiled module runs them: in a CUDA graph, with PDL.
#include "cuda/module/conv/candidates.h"
#include "cuda/runtime/stream.h"
#include "cuda/runtime/timer.h"

namespace ssmrt::cuda::conv {
namespace {

// The stream is a new one, since the caller's may be one that cannot be captured.
std::vector<tune::Timing> measure_on_new_stream(const Conv& conv, const Context& caller) {
  const Stream stream;
  Context context = stream.context();
  context.cublaslt = caller.cublaslt;
  context.overlaps = true;
  GraphTimer timer(context);
  const Filter& filter = conv.filter;
  const int64_t row = filter.columns.output * filter.outputs, image = filter.rows.output * row;
  const auto bind = [&](tune::ScratchOutputs& outputs) -> tune::BoundProblem {
    Conv problem = conv;
    problem.y = {outputs.allocate({filter.type, conv.batch * image}),
                 filter.type,
                 {image, row, filter.outputs, 1}};
    return [&, problem](Chooser& chooser) {
      context.start(chooser);
      run_candidate(problem, chooser, context);
    };
  };
  return tune::measure_candidates(bind, filter.type, false, timer);
}

}  // namespace

std::vector<tune::Timing> measure_candidates(const Conv& conv, const Context& context) {
  check(cudaStreamSynchronize(context.stream()), "computing the inputs to tune on");
  try {
    return measure_on_new_stream(conv, context);
  } catch (const std::runtime_error&) {
    return {};  // the memory ran out, or a capture was invalidated; the heuristic still serves
  }
}

}  // namespace ssmrt::cuda::conv
