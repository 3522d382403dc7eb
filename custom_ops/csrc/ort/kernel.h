// One node of a session, running one of our ops.
#pragma once

#include <memory>
#include <vector>

#include "ort/api.h"
#include "registry.h"

namespace ssmrt::cuda {
class Workspaces;
}

namespace ssmrt::ort {

enum class Provider { kCpu, kCuda };

class Kernel {
 public:
  Kernel(const RegisteredOp& op, Provider provider, const OrtKernelInfo* info);

  // May run on several threads at once.
  void compute(OrtKernelContext* context) const;

 private:
  const RegisteredOp& op_;
  std::vector<Attribute> attributes_;
  int threads_;
  std::shared_ptr<cuda::Workspaces> workspaces_;  // only on the CUDA provider
};

}  // namespace ssmrt::ort
