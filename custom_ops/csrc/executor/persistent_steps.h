// A GPU queue's runs of one token, each planned once as a persistent kernel.
#pragma once

#include <list>

#include "cuda/persistent/planner.h"
#include "cuda/persistent/step.h"
#include "cuda/runtime/nvtx.h"
#include "cuda/runtime/timer.h"
#include "executor/device.h"
#include "tune/tuner.h"

namespace ssmrt::cuda {

class PersistentSteps {
 public:
  // Returns false, with nothing run, if the steps are to be separate kernels.
  bool run(const graph::TokenRun& run, const Context& context) {
    if (tune::Tuner::tunes()) return false;  // the tuner is there for the separate kernels
    const Planned& planned = find(run, context);
    const Offer offers[] = {{"persistent", planned.declined, !planned.declined},
                            {"separate", std::nullopt, true}};
    Timer timer(context);
    if (tune::Tuner("Step", [] { return "tokens=1"; }, timer).choose(offers, 2) != 0) return false;
    const NvtxRange range("Step");
    (last = planned.step)->launch(context);
    return true;
  }

  std::optional<persistent::Planner> planner;    // while it is there, it takes the queue's work
  std::shared_ptr<const persistent::Step> last;  // a graph that captures it must keep it alive

 private:
  static constexpr size_t kKept = 8;

  struct Planned {
    std::vector<int64_t> key;
    std::optional<Declined> declined;
    std::shared_ptr<const persistent::Step> step;
  };

  const Planned& find(const graph::TokenRun& run, const Context& context) {
    const auto has_key = [&](const Planned& planned) { return planned.key == run.key; };
    if (const auto found = std::find_if(known_.begin(), known_.end(), has_key);
        found != known_.end()) {
      known_.splice(known_.begin(), known_, found);
      return known_.front();
    }
    if (known_.size() == kKept) known_.pop_back();
    return known_.emplace_front(plan(run, context));
  }

  Planned plan(const graph::TokenRun& run, const Context& context) {
    const Device& device = context.device();
    if (!device.hopper) return {run.key, Declined::kArchitecture, nullptr};
    planner.emplace(device.sm_count, run.arena, run.arena_bytes);
    const std::shared_ptr<void> at_end(nullptr, [&](void*) { planner.reset(); });
    try {
      run.enqueue();
      const persistent::Program program = planner->finish(device.shared_memory);
      return {run.key, std::nullopt, std::make_shared<persistent::Step>(program, context)};
    } catch (const persistent::Refusal& refusal) {
      return {run.key, refusal.reason, nullptr};
    }
  }

  std::list<Planned> known_;  // most recently used first
};

}  // namespace ssmrt::cuda
