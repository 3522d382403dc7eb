#include "graph/executor.h"

#include "graph/lowering.h"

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
      common(fused(lower(source), {}, {Stage::kAny}, options)),
      many(device.is_in_host_memory() ? Variant(common.program, common.matches)
                                      : fused(common.program, common.matches,
                                              {Stage::kGpuMany, Stage::kGpuLast}, options)),
      few(device.is_in_host_memory()
              ? fused(common.program, common.matches, {Stage::kFew}, options)
              : fused(common.program, common.matches,
                      {Stage::kGpuFirst, Stage::kFew, Stage::kGpuLast}, options)),
      weights(device, {&many.program, &few.program}) {}

Executor::Executor(const Source& source, const Options& options, Device& device)
    : device_(device), compiled_(source, options, device) {
  take_lane();  // so that a device that cannot run says so now
}

RunReport Executor::run(std::vector<Tensor> inputs, const MakeOutput& make_output,
                        const cpu::Context& threads) {
  const auto [lane, busy] = take_lane();
  const std::string& path = compiled_.options.trace;
  Trace trace;
  const RunReport report = lane->run(inputs, make_output, threads, path.empty() ? nullptr : &trace);
  if (!path.empty()) trace.append_to(path);
  return report;
}

// The first that is free, so that a lone caller always finds its recordings.
std::pair<Lane*, std::unique_lock<std::mutex>> Executor::take_lane() {
  const std::lock_guard<std::mutex> lock(mutex_);
  for (KeptLane& kept : lanes_) {
    std::unique_lock<std::mutex> busy(kept.busy, std::try_to_lock);
    if (busy) return {kept.lane.get(), std::move(busy)};
  }
  auto lane = std::make_unique<Lane>(compiled_, device_);
  KeptLane& kept = lanes_.emplace_back();
  kept.lane = std::move(lane);
  return {kept.lane.get(), std::unique_lock<std::mutex>(kept.busy)};
}

}  // namespace ssmrt::graph
