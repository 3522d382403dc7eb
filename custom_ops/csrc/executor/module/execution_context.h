// What a run of a module cannot share with another that runs at the same time: a queue, an arena,
// and the plans for the shapes that it has seen, with their captured graphs.
#pragma once

#include <atomic>
#include <list>

#include "compiler/module/region.h"
#include "executor/module/launcher.h"

namespace ssmrt::module {

struct CompiledRegion : Region {
  using Region::Region;
  std::shared_ptr<const Plan> latest_plan;  // for reports; it is loaded and stored atomically
};

// For reports.
struct Counters {
  std::atomic<int64_t> plans{0}, planning_nanoseconds{0}, replays{0}, arena_bytes{0};
};

struct Run {
  const std::vector<Tensor>& inputs;  // contiguous, and on the device
  // The memory for a contiguous output, on the device.
  std::function<void*(size_t port, const Shape& shape)> make_output;
  const cpu::Context& threads;
  void* stream;  // a CUDA stream that may still be writing the inputs, or null
};

class ExecutionContext {
 public:
  ExecutionContext(const graph::Options& options, graph::Device& device, Counters& counters);

  // The outputs are complete on return.
  void run(CompiledRegion& region, const Run& run);

 private:
  struct KeptPlan {
    const Region* region;
    std::vector<int64_t> key;  // the inputs' shapes, and the values that the plan depends on
    std::unique_ptr<Launcher> launcher;
    int64_t bytes;
  };

  std::vector<Tensor> fetch_needed_values(const Region& region, std::vector<Tensor> inputs);
  Launcher& launcher_for(CompiledRegion& region, const std::vector<Tensor>& inputs);
  void enqueue(CompiledRegion& region, const Run& run, graph::Trace* trace);

  const graph::Options& options_;
  graph::Device& device_;
  Counters& counters_;
  graph::Block arena_, fetched_, out_of_range_;
  std::unique_ptr<graph::Queue> queue_;
  std::list<KeptPlan> plans_;  // most recently used first
  int64_t plan_bytes_ = 0;
};

}  // namespace ssmrt::module
