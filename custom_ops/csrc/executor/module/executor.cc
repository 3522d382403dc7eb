#include "executor/module/executor.h"

namespace ssmrt::module {

Executor::Executor(const graph::Options& options, graph::Device& device)
    : options_(options), device_(device) {}

size_t Executor::add_region(const graph::Source& source) {
  contexts_.take(options_, device_, counters_);  // so that a device that cannot run says so now
  const auto upload = [this](const void* data, int64_t bytes) -> std::shared_ptr<const void> {
    const auto block =
        std::make_shared<graph::Block>(device_, graph::Block::kDevice, "the weights");
    char* const memory = block->reserve(bytes);
    if (bytes) device_.copy(memory, data, bytes);
    packed_bytes_ += bytes;
    return {block, memory};
  };
  const auto pack = [this](const Filter& filter) { return device_.pack(filter); };
  regions_.emplace_back(source, options_, Target{device_.is_in_host_memory(), upload, pack});
  return regions_.size() - 1;
}

void Executor::run(size_t region, const Run& run) {
  const auto [context, busy] = contexts_.take(options_, device_, counters_);
  context->run(regions_[region], run);
}

Report Executor::report() const {
  Report report{{},
                {},
                packed_bytes_,
                counters_.plans,
                counters_.planning_nanoseconds,
                counters_.replays,
                counters_.arena_bytes};
  for (const auto& [graph, nodes] : left_) {
    report.left.insert(report.left.end(), nodes.begin(), nodes.end());
  }
  for (const CompiledRegion& region : regions_) {
    RegionReport& own = report.regions.emplace_back();
    own.nodes = region.node_count();
    const std::shared_ptr<const Plan> plan = std::atomic_load(&region.latest_plan);
    own.matches = plan ? plan->matches : region.matches();
    if (!plan) continue;
    for (const Step& step : plan->program.steps) ++own.steps[name_of(step)];
  }
  return report;
}

}  // namespace ssmrt::module
