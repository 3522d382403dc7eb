// The rule "conv_norms": a norm over a layer's channels is offered to that layer's kernel.
#include "compiler/module/fusions.h"

namespace ssmrt::module {
namespace {

// Our RMSNorm op as the same step as a layer norm, where it can be one.
std::optional<NormStep> as_norm(const Program& program, const OpStep* call) {
  if (!call || call->op->schema.type != std::string_view("RMSNorm")) return std::nullopt;
  const auto input = [&](const char* name) {
    return call->inputs[call->op->schema.input_index(name)];
  };
  const auto is_constant = [&](const View& view) {
    return !view || program[view].place == Place::kWeight;
  };
  const int64_t width = input("x").shape.back(), group = call->attribute<int64_t>("group_size");
  if ((group != 0 && group != width) || !is_constant(input("weight")) ||
      !is_constant(input("bias")) ||
      (input("gate") && !call->attribute<int64_t>("norm_before_gate"))) {
    return std::nullopt;
  }
  const auto rows = [&](const View& view) {
    return view ? view.reshaped({view.elements() / width, width}).value() : view;
  };
  NormStep norm;
  norm.x = rows(input("x"));
  norm.residual = rows(input("residual"));
  norm.gate = rows(input("gate"));
  norm.y = rows(call->outputs[0]);
  norm.sum = rows(call->outputs[1]);
  norm.weight = input("weight");
  norm.bias = input("bias");
  norm.eps = call->attribute<float>("eps");
  norm.subtracts_mean = call->attribute<int64_t>("subtract_mean");
  norm.gate_function = norm.gate ? Function::kSilu : Function::kNone;
  return norm;
}

}  // namespace

bool attach_norm(Sweep& sweep, int at) {
  const NormStep* given = sweep.step<NormStep>(at);
  const std::optional<NormStep> norm =
      given ? *given : as_norm(sweep.program, sweep.step<OpStep>(at));
  if (!norm) return false;
  const int writer = sweep.only_writer(norm->x);
  const ConvStep* conv = sweep.step<ConvStep>(writer);
  if (!conv || conv->norm || !sweep.is_ready(norm->gate, writer) ||
      !sweep.is_ready(norm->residual, writer) || conv->y.shape[3] != norm->x.shape[1] ||
      conv->y.elements() != norm->x.elements() || !(conv->y.reshaped(norm->x.shape) == norm->x)) {
    return false;
  }
  ConvStep fused = *conv;
  fused.norm = norm;
  fused.only_norm_reads_y = sweep.private_writer(norm->x, at) >= 0;
  sweep.remove(at);
  sweep.replace(writer, std::move(fused));
  return true;
}

}  // namespace ssmrt::module
