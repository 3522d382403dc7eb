#include "executor/executor.h"

#include "compiler/lowering/lowering.h"

namespace ssmrt::graph {
namespace {

Variant fused(Program program, RuleCounts matches, std::initializer_list<Stage> stages,
              const Options& options) {
  for (Stage stage : stages) fuse(program, stage, options.without, matches);
  return Variant(std::move(program), std::move(matches));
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
      weights(device, {&many.program, &few.program}, options.borrow_weights) {}

Executor::Executor(const Source& source, const Options& options, Device& device)
    : device_(device), compiled_(source, options, device) {
  take_context();  // so that a device that cannot run says so now
}

void Executor::run(std::vector<Tensor> inputs, const MakeOutput& make_output,
                   const cpu::Context& threads) {
  const auto [context, busy] = take_context();
  context->run(inputs, make_output, threads);
}

// Takes the first that is free, so that a lone caller always finds its captured graphs.
std::pair<ExecutionContext*, std::unique_lock<std::mutex>> Executor::take_context() {
  const std::lock_guard<std::mutex> lock(mutex_);
  for (KeptContext& kept : contexts_) {
    std::unique_lock<std::mutex> busy(kept.busy, std::try_to_lock);
    if (busy) return {kept.context.get(), std::move(busy)};
  }
  auto context = std::make_unique<ExecutionContext>(compiled_, device_);
  KeptContext& kept = contexts_.emplace_back();
  kept.context = std::move(context);
  return {kept.context.get(), std::unique_lock<std::mutex>(kept.busy)};
}

}  // namespace ssmrt::graph
