// A whole step of one token as one persistent kernel.
#pragma once

#include "cuda/persistent/schedule.h"
#include "cuda/runtime/stream.h"

namespace ssmrt::cuda::persistent {

// A program on the current GPU, with its mailbox. Its launches must all be on one stream.
class Step {
 public:
  Step(const Program& program, const Context& context);

  void launch(const Context& context) const;

 private:
  Owned<char*, cudaFree> memory_;
  Params params_;
};

}  // namespace ssmrt::cuda::persistent
