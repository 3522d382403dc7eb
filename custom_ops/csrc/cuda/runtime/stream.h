// A CUDA stream of our own, with the scratch memory that its kernels reuse.
#pragma once

#include <memory>

#include "cuda/runtime/context.h"

namespace ssmrt::cuda {

template <auto kDestroy>
struct Destroy {
  template <class Handle>
  void operator()(Handle handle) const {
    kDestroy(handle);
  }
};

// Owns a handle of CUDA or cuBLAS.
template <class Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<kDestroy>>;

using Event = Owned<cudaEvent_t, cudaEventDestroy>;
Event make_event(unsigned flags = cudaEventDefault);

// It belongs to the GPU that is current when it is made.
class Stream {
 public:
  Stream();

  cudaStream_t get() const { return stream_.get(); }
  Context context(const Mirror& sent = {}) const { return Context(*workspaces_, get(), sent); }

 private:
  std::shared_ptr<Workspaces> workspaces_ = make_workspaces();
  Owned<cudaStream_t, cudaStreamDestroy> stream_;
};

}  // namespace ssmrt::cuda
