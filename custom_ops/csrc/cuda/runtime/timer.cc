#include "cuda/runtime/timer.h"

#include "cuda/runtime/cuda_graph.h"

namespace ssmrt::cuda {

std::shared_ptr<void> Timer::allocate(int64_t bytes) {
  void* data = nullptr;
  check(cudaMalloc(&data, bytes), "allocating memory to tune in");
  std::shared_ptr<void> memory(data, cudaFree);
  check(cudaMemsetAsync(data, 0xff, bytes, context_.stream()), "filling memory");
  return memory;
}

void Timer::read(void* to, const void* from, int64_t bytes) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, context_.stream()), "reading");
  check(cudaStreamSynchronize(context_.stream()), "running a candidate");
}

double Timer::time(const std::function<void()>& action) {
  const auto start = make_event(), stop = make_event();
  check(cudaEventRecord(start.get(), context_.stream()), "starting a timer");
  action();
  check(cudaEventRecord(stop.get(), context_.stream()), "stopping a timer");
  check(cudaEventSynchronize(stop.get()), "running a candidate");
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, start.get(), stop.get()), "reading a timer");
  return 1e-3 * milliseconds;
}

double GraphTimer::time(const std::function<void()>& action) {
  const CudaGraph graph(context_.stream(), action);
  const auto launch = [&] { graph.launch(context_.stream()); };
  launch();  // the first launch also uploads the graph
  return Timer::time(launch);
}

}  // namespace ssmrt::cuda
