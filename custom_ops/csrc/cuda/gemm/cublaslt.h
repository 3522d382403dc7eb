// Matrix products by cuBLASLt, which is opened at run time: the library loads, and builds, without
// it.
#pragma once

#include <array>
#include <map>
#include <memory>

#include "cuda/runtime/context.h"
#include "ops/gemm.h"

namespace ssmrt::cuda {

// For one stream of the current GPU.
class Cublas {
 public:
  // Throws, with the remedy, if cuBLASLt is not installed.
  Cublas();

  // Enqueues a plain layer. False, with nothing done, if the library has no kernel for it.
  bool multiply(const Gemm& gemm, cudaStream_t stream);

 private:
  struct Plan;
  using Key = std::array<int64_t, 11>;

  std::shared_ptr<Plan> make_plan(const Gemm& gemm) const;

  std::shared_ptr<void> handle_, workspace_;
  std::map<Key, std::shared_ptr<Plan>> plans_;  // null where there is no kernel
};

}  // namespace ssmrt::cuda
