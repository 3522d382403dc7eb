// The rule "conv_norms": a layer norm over a layer's channels is offered to that layer's kernel.
#include "compiler/module/fusions.h"

namespace ssmrt::module {

bool attach_norm(Sweep& sweep, int at) {
  const NormStep* norm = sweep.step<NormStep>(at);
  if (!norm || norm->residual) return false;
  const int writer = sweep.only_writer(norm->x);
  const ConvStep* conv = sweep.step<ConvStep>(writer);
  if (!conv || conv->norm || !sweep.is_ready(norm->gate, writer) ||
      conv->y.shape[3] != norm->x.shape[1] || conv->y.elements() != norm->x.elements() ||
      !(conv->y.reshaped(norm->x.shape) == norm->x)) {
    return false;
  }
  ConvStep fused = *conv;
  fused.norm = *norm;
  fused.only_norm_reads_y = sweep.private_writer(norm->x, at) >= 0;
  sweep.remove(at);
  sweep.replace(writer, std::move(fused));
  return true;
}

}  // namespace ssmrt::module
