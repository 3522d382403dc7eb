#include "cuda/runtime/stream.h"

namespace ssmrt::cuda {

Event make_event(unsigned flags) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "making an event");
  return Event(event);
}

Stream::Stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "making a stream");
  stream_.reset(stream);
  context();  // throws if our kernels cannot run on this GPU
}

}  // namespace ssmrt::cuda
