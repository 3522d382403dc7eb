// A graph compiled for one device, ready to run.
#pragma once

#include "executor/context_pool.h"
#include "executor/execution_context.h"

namespace ssmrt::graph {

class Executor {
 public:
  // Throws a Refusal or OutOfMemory. Nothing of `source` is needed afterwards.
  Executor(const Source& source, const Options& options, Device& device);

  // If weights are borrowed, this must come before the first run, and the constants must outlive
  // it.
  void borrow_constants(const Weights::FindConstant& find) {
    compiled_.weights.borrow(find);
    has_borrowed_ = true;
  }
  bool has_weights() const { return has_borrowed_ || !compiled_.weights.borrows(); }

  // The tensors are on the device, and of the source's types and fixed sizes. An output may be the
  // pool that it replaces. Bad indices change no state. Any number of threads may run at once.
  void run(std::vector<Tensor> inputs, const MakeOutput& make_output, const cpu::Context& threads);

  const Compiled& compiled() const { return compiled_; }
  Device& device() const { return device_; }

 private:
  Device& device_;
  Compiled compiled_;
  std::atomic<bool> has_borrowed_{false};
  ContextPool<ExecutionContext> contexts_;
};

}  // namespace ssmrt::graph
