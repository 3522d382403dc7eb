#include "executor/executor.h"

#include "compiler/lowering/lowering.h"
#include "ops/gemv_limits.h"

namespace ssmrt::graph {
namespace {

Variant fused(Program program, RuleCounts matches, std::initializer_list<Stage> stages,
              const Options& options) {
  for (Stage stage : stages) fuse(program, stage, options.without, matches);
  return Variant(std::move(program), std::move(matches));
}

// The most tokens, from 4 to 8, that suit the GEMV kernel in every layer that has no other choice.
// A plain 16-bit layer can leave its norm to a kernel of its own.
int64_t few_tokens_on_gpu(const Program& program) {
  int64_t widest = 1;
  for (const Step& step : program.steps) {
    const auto* layer = std::get_if<LinearStep>(&step);
    if (!layer) continue;
    const DType type = program[layer->x].type;
    const bool can_separate = layer->normalises && layer->epilogue.is_identity() &&
                              !layer->convolution && type != DType::kFloat32 &&
                              program[layer->weight].type == type;
    if (!can_separate) widest = std::max(widest, layer->x.width());
  }
  return std::clamp<int64_t>(kMostGemvInputs / widest, 4, 8);
}

}  // namespace

Compiled::Compiled(const Source& source, const Options& given, Device& device)
    : options(given),
      inputs(source.inputs),
      outputs(source.outputs),
      common(fused(lower(source), {}, {Stage::kAny}, options)),
      many(device.is_in_host_memory() ? Variant(common.program, common.matches)
                                      : fused(common.program, common.matches,
                                              {Stage::kGpuMany, Stage::kGpuLast}, options)),
      few(device.is_in_host_memory()
              ? fused(common.program, common.matches, {Stage::kFew}, options)
              : fused(common.program, common.matches,
                      {Stage::kGpuFirst, Stage::kFew, Stage::kGpuLast}, options)),
      weights(device, {&many.program, &few.program}, options.borrow_weights) {
  if (options.is_few_tokens_given) return;
  options.few_tokens = device.is_in_host_memory() ? 8 : few_tokens_on_gpu(few.program);
}

Executor::Executor(const Source& source, const Options& options, Device& device)
    : device_(device), compiled_(source, options, device) {
  contexts_.take(compiled_, device_);  // so that a device that cannot run says so now
}

void Executor::run(std::vector<Tensor> inputs, const MakeOutput& make_output,
                   const cpu::Context& threads) {
  const auto [context, busy] = contexts_.take(compiled_, device_);
  context->run(inputs, make_output, threads);
}

}  // namespace ssmrt::graph
