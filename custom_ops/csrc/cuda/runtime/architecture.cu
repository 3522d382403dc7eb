#include <cstdlib>
#include <string_view>

#include "cuda/runtime/context.h"

namespace ssmrt::cuda {
namespace {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr int kMarkerThreads = 64;
#else
constexpr int kMarkerThreads = 32;
#endif

// Never launched. Its launch bound tells the host which build of the kernels the driver chose.
__global__ void __launch_bounds__(kMarkerThreads) marker() {}

}  // namespace

bool runs_hopper_code() {
  const char* cap = std::getenv("SSMRT_CUDA_ARCH");
  if (cap && std::string_view(cap) == "80") return false;
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, marker), "loading the kernels for this GPU");
  return attributes.maxThreadsPerBlock == 64;
}

}  // namespace ssmrt::cuda
