// Runs one plan on a queue.
//
// A caller's inputs and outputs may be at new addresses in every run, and a captured graph fixes
// its addresses. So the steps that touch them, which are usually the first and the last, are
// launched one by one, and the stretches between them are captured. Nothing is copied. A caller
// with a caching allocator comes back with the same few addresses, and for those the whole plan is
// captured.
#pragma once

#include "compiler/module/arguments.h"
#include "compiler/module/region.h"
#include "executor/device.h"
#include "executor/trace.h"

namespace ssmrt::module {

class Launcher {
 public:
  struct Memory {
    char* arena;
    const std::vector<Tensor>& inputs;
    std::vector<void*> outputs;
    int32_t* out_of_range;
  };

  Launcher(std::shared_ptr<const Plan> plan, graph::Device& device);

  const Plan& plan() const { return *plan_; }
  void launch(const Memory& memory, graph::Queue& queue, graph::Trace* trace);
  // Returns whether it replayed. It captures in its second run, so a shape that comes only once
  // does not pay for that.
  bool replay_or_launch(const Memory& memory, graph::Queue& queue);
  void forget_graphs();

 private:
  struct Stretch {
    size_t first, end;  // steps
    bool can_be_captured;
    std::unique_ptr<graph::CapturedGraph> graph = {};
  };

  // One set of addresses for the caller's tensors.
  struct Placement {
    std::vector<char*> addresses;
    int runs = 0;
    std::unique_ptr<graph::CapturedGraph> graph = {};  // of the whole plan
  };

  Placement* current_placement();
  bool run_stretches(const Memory& memory, graph::Queue& queue);
  void locate_buffers(const Memory& memory);
  void enqueue(size_t first, size_t end, const Memory& memory, graph::Queue& queue);
  void enqueue(const OpStep& step, const Arguments& arguments, graph::Queue& queue) const;

  std::shared_ptr<const Plan> plan_;
  graph::Block known_;               // the device's copy of the plan's known values
  std::vector<char*> addresses_;     // by buffer
  std::vector<int> caller_buffers_;  // the inputs and outputs
  const char* arena_ = nullptr;      // where it was when `addresses_` were worked out
  std::vector<Stretch> stretches_;
  std::vector<Placement> placements_;  // oldest first
  bool has_run_ = false;
};

}  // namespace ssmrt::module
