// CUDA graph capture and replay.
#pragma once

#include <functional>

#include "cuda/runtime/stream.h"

namespace ssmrt::cuda {

class CudaGraph {
 public:
  // Captures what `enqueue` launches on the stream, without running it. Throws if the capture is
  // invalidated, as it is when another thread synchronises the whole GPU.
  CudaGraph(cudaStream_t stream, const std::function<void()>& enqueue);

  void launch(cudaStream_t stream) const;

 private:
  Owned<cudaGraphExec_t, cudaGraphExecDestroy> graph_;
};

}  // namespace ssmrt::cuda
