#pragma once

#include "tune/timer.h"

namespace ssmrt::cpu {

class Timer final : public tune::Timer {
 public:
  explicit Timer(int threads) : threads_(threads) {}

  std::string name() const override;
  std::shared_ptr<void> allocate(int64_t bytes) override;
  void read(void* to, const void* from, int64_t bytes) override;
  double time(const std::function<void()>& action) override;

 private:
  int threads_;
};

}  // namespace ssmrt::cpu
