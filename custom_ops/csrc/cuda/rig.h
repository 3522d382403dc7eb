#pragma once

#include "cuda/context.h"
#include "tune/rig.h"

namespace ssmrt::cuda {

class Rig final : public tune::Rig {
 public:
  explicit Rig(const Context& context) : context_(context) {}

  std::string name() const override { return context_.device().name; }
  std::shared_ptr<void> allocate(int64_t bytes) override;
  void read(void* to, const void* from, int64_t bytes) override;
  double time(const std::function<void()>& action) override;

 private:
  const Context& context_;
};

}  // namespace ssmrt::cuda
