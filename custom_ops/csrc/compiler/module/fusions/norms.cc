// The rule "norms": a layer norm takes in the sum before it, and the activation or gate after it.
#include "compiler/module/fusions.h"

namespace ssmrt::module {
namespace {

// If other steps read the sum too, the norm stores it, and so takes the place of the addition.
bool fuse_sum(Sweep& sweep, int at, NormStep norm) {
  const int writer = sweep.only_writer(norm.x);
  const ElementwiseStep* map = sweep.step<ElementwiseStep>(writer);
  if (norm.residual || operands_of(map, Opcode::kAdd).empty() || !sweep.program.is_whole(norm.x)) {
    return false;
  }
  for (const View& term : map->inputs) {  // a chain that ends in the sum computes it for nothing
    if (sweep.step<ElementwiseStep>(sweep.private_writer(term, writer))) return false;
  }
  const std::optional<View> x = remap(map->y, map->inputs[0], norm.x);
  const std::optional<View> residual = remap(map->y, map->inputs[1], norm.x);
  if (!x || !residual) return false;
  if (sweep.private_writer(norm.x, at) < 0) norm.sum = norm.x;
  norm.x = *x;
  norm.residual = *residual;
  if (!has_valid_layouts(norm)) return false;
  sweep.remove(at);
  sweep.replace(writer, std::move(norm));
  return true;
}

// The norm that computes all of `read` for this step alone, now writing the step's result.
std::optional<NormStep> norm_before(const Sweep& sweep, int at, const View& read) {
  const NormStep* norm = sweep.step<NormStep>(sweep.private_writer(read, at));
  if (!norm || norm->gate || norm->y.buffer != read.buffer || !sweep.program.is_whole(read)) {
    return std::nullopt;
  }
  const std::optional<View> y = remap(read, sweep.step<ElementwiseStep>(at)->y, norm->y);
  if (!y) return std::nullopt;
  NormStep fused = *norm;
  fused.y = *y;
  return fused;
}

// It stays where it is if it can, because its sum may be read before the later step.
bool take_in(Sweep& sweep, int at, const View& read, NormStep norm) {
  const int writer = sweep.only_writer(read);
  const bool can_stay = sweep.is_ready(norm.gate, writer);
  if (!has_valid_layouts(norm) || (!can_stay && norm.sum)) return false;
  sweep.remove(can_stay ? at : writer);
  sweep.replace(can_stay ? writer : at, std::move(norm));
  return true;
}

bool fuse_gate(Sweep& sweep, int at, const View& own, const View& other) {
  std::optional<NormStep> norm = norm_before(sweep, at, own);
  if (!norm) return false;
  const std::optional<View> gate =
      remap(own, other, sweep.step<NormStep>(sweep.only_writer(own))->y);
  if (!gate) return false;
  norm->gate = *gate;
  const int activation = sweep.private_writer(other, at);
  if (const auto* map = sweep.step<ElementwiseStep>(activation);
      map && map->is(Opcode::kFunction)) {
    if (const std::optional<View> raw = remap(map->y, map->inputs[0], *gate)) {
      NormStep with_function = *norm;
      with_function.gate = *raw;
      with_function.gate_function = map->instructions[0].function;
      if (take_in(sweep, at, own, std::move(with_function))) return sweep.remove(activation), true;
    }
  }
  return take_in(sweep, at, own, *std::move(norm));
}

}  // namespace

bool fuse_around_norm(Sweep& sweep, int at) {
  if (const NormStep* norm = sweep.step<NormStep>(at))
    return !norm->gate && fuse_sum(sweep, at, *norm);
  const ElementwiseStep* map = sweep.step<ElementwiseStep>(at);
  if (map && map->is(Opcode::kFunction)) {
    std::optional<NormStep> norm = norm_before(sweep, at, map->inputs[0]);
    if (!norm || norm->function != Function::kNone) return false;
    norm->function = map->instructions[0].function;
    return take_in(sweep, at, map->inputs[0], *std::move(norm));
  }
  for (const auto& [own, other] : operands_of(map, Opcode::kMultiply)) {
    if (fuse_gate(sweep, at, own, other)) return true;
  }
  return false;
}

}  // namespace ssmrt::module
