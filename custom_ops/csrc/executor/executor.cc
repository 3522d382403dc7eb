#include "executor/executor.h"

#include "compiler/lowering/lowering.h"

namespace ssmrt::graph {
namespace {

Variant fused(Program program, RuleCounts matches, std::initializer_list<Stage> stages,
              const Options& options) {
  for (Stage stage : stages) fuse(program, stage, options.without, matches);
  return Variant(std::move(program), std::move(matches));
}

// Every block of a GPU's GEMV repeats the prologue for every token. On an H200, at five tokens, that
// beats separate kernels for inputs of 1536, and loses to them for inputs of 3584.
bool gemv_suits_eight_tokens(const Program& program) {
  return std::all_of(program.steps.begin(), program.steps.end(), [](const Step& step) {
    const auto* layer = std::get_if<LinearStep>(&step);
    return !layer || layer->x.width() <= 2048;
  });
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
  if (device.is_in_host_memory() || gemv_suits_eight_tokens(few.program)) options.few_tokens = 8;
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
