#pragma once

#include "cuda/runtime/context.h"
#include "tune/timer.h"

namespace ssmrt::cuda {

class Timer : public tune::Timer {
 public:
  explicit Timer(const Context& context) : context_(context) {}

  std::string name() const override { return context_.device().name; }
  std::shared_ptr<void> allocate(int64_t bytes) override;
  void read(void* to, const void* from, int64_t bytes) override;
  double time(const std::function<void()>& action) override;

 protected:
  const Context& context_;
};

// Times kernels as a CUDA graph, which leaves out the host's cost of launching them.
class GraphTimer final : public Timer {
 public:
  using Timer::Timer;
  double time(const std::function<void()>& action) override;
};

}  // namespace ssmrt::cuda
