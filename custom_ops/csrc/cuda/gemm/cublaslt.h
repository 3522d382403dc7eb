// GEMMs by cuBLASLt. The library is opened at run time, so that libssmrt loads without it.
#pragma once

#include <memory>

#include "cuda/runtime/context.h"
#include "ops/gemm.h"

namespace ssmrt::cuda {

// A handle with its workspace, on the current GPU. It serves one stream at a time.
class CublasLt {
 public:
  // Throws, with the remedy, if cuBLASLt is not installed.
  CublasLt();
  ~CublasLt();

  // Enqueues a plain GEMM. Returns false, with nothing enqueued, if cuBLASLt has no algorithm for
  // it.
  bool matmul(const Gemm& gemm, cudaStream_t stream);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace ssmrt::cuda
