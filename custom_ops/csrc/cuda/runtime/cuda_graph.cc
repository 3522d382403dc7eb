#include "cuda/runtime/cuda_graph.h"

#include "cuda/runtime/nvtx.h"

namespace ssmrt::cuda {

CudaGraph::CudaGraph(cudaStream_t stream, const std::function<void()>& enqueue) {
  const NvtxRange range("capture CUDA graph");
  Owned<cudaGraph_t, cudaGraphDestroy> captured;
  const auto end_capture = [&] {
    cudaGraph_t graph = nullptr;
    const cudaError_t status = cudaStreamEndCapture(stream, &graph);
    cudaGetLastError();
    captured.reset(graph);
    return status;
  };
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "capturing a graph");
  try {
    enqueue();
  } catch (...) {
    end_capture();
    throw;
  }
  check(end_capture(), "capturing a graph");
  cudaGraphExec_t ready = nullptr;
  check(cudaGraphInstantiate(&ready, captured.get(), 0), "instantiating a graph");
  graph_.reset(ready);
}

void CudaGraph::launch(cudaStream_t stream) const {
  const NvtxRange range("launch CUDA graph");
  check(cudaGraphLaunch(graph_.get(), stream), "launching a graph");
}

}  // namespace ssmrt::cuda
