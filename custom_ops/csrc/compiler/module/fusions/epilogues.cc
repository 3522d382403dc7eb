// The rule "epilogues": an activation, and then a residual, join the layer before them.
#include "compiler/module/fusions.h"

namespace ssmrt::module {
namespace {

// The layer that computes all of `read` for this step alone, now writing the step's result.
std::optional<ConvStep> layer_before(const Sweep& sweep, int at, const View& read) {
  const ConvStep* conv = sweep.step<ConvStep>(sweep.private_writer(read, at));
  const View& result = sweep.step<ElementwiseStep>(at)->y;
  if (!conv || conv->residual || !sweep.program.is_whole(read) || result.type != read.type) {
    return std::nullopt;
  }
  const std::optional<View> y = remap(read, result, conv->y);
  if (!y) return std::nullopt;
  ConvStep fused = *conv;
  fused.y = *y;
  return fused;
}

// It takes the later step's place, where the residual is ready.
bool move_layer(Sweep& sweep, int at, const View& read, ConvStep conv) {
  if (!has_valid_layouts(conv)) return false;
  sweep.remove(sweep.only_writer(read));
  sweep.replace(at, std::move(conv));
  return true;
}

}  // namespace

bool fuse_epilogue(Sweep& sweep, int at) {
  const ElementwiseStep* map = sweep.step<ElementwiseStep>(at);
  if (map && map->is(Opcode::kFunction)) {
    std::optional<ConvStep> conv = layer_before(sweep, at, map->inputs[0]);
    if (!conv || conv->function != Function::kNone) return false;
    conv->function = map->instructions[0].function;
    return move_layer(sweep, at, map->inputs[0], *std::move(conv));
  }
  for (const auto& [own, other] : operands_of(map, Opcode::kAdd)) {
    std::optional<ConvStep> conv = layer_before(sweep, at, own);
    if (!conv || other.type != own.type) continue;
    const auto residual = remap(own, other, sweep.step<ConvStep>(sweep.only_writer(own))->y);
    if (!residual) continue;
    conv->residual = *residual;
    if (move_layer(sweep, at, own, *std::move(conv))) return true;
  }
  return false;
}

}  // namespace ssmrt::module
