// Whether a GPU can run this build's kernels, and if it cannot, the cause and the fix.
#include <cstdlib>

#include "cuda/runtime/context.h"

namespace ssmrt::cuda {
namespace {

constexpr int kOldestArchitecture = 80;

constexpr int kHopperThreads = 64;
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr int kProbeThreads = kHopperThreads;
#else
constexpr int kProbeThreads = 32;
#endif

// Its launch bound tells the host whether the driver chose the sm_90a build of the kernels.
__global__ void __launch_bounds__(kProbeThreads) probe_kernel() {}

// `tenths` is 86 for "8.6".
std::string dotted(int tenths) {
  return std::to_string(tenths / 10) + "." + std::to_string(tenths % 10);
}

// `version` is 12040 for "CUDA 12.4".
std::string cuda_release(int version) {
  return "CUDA " + std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

std::string driver_fault() {
  int version = 0;
  cudaDriverGetVersion(&version);
  if (version == 0) return "no NVIDIA driver is installed; install one, or use the CPU";
  return "the NVIDIA driver supports " + cuda_release(version) + ", but ssmrt was built with " +
         cuda_release(CUDART_VERSION) + "; update the driver, or build ssmrt with an older nvcc";
}

// SSMRT_CUDA_ARCH makes a card behave as an older one.
int capped(int architecture) {
  const char* text = std::getenv("SSMRT_CUDA_ARCH");
  const int cap = text ? std::atoi(text) : 0;
  return cap > 0 ? std::min(architecture, cap) : architecture;
}

}  // namespace

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would be blamed for it
  if (status == cudaErrorInsufficientDriver || status == cudaErrorUnsupportedPtxVersion) {
    throw std::runtime_error(driver_fault());
  }
  throw std::runtime_error(std::string("CUDA, ") + doing + ": " + cudaGetErrorString(status));
}

Device query_device(int ordinal) {
  cudaDeviceProp properties;
  check(cudaGetDeviceProperties(&properties, ordinal), "reading the GPU's properties");
  const int architecture = capped(10 * properties.major + properties.minor);
  const std::string name = properties.name;
  if (architecture < kOldestArchitecture) {
    throw std::runtime_error("the " + name + " has compute capability " + dotted(architecture) +
                             ", but ssmrt's kernels need " + dotted(kOldestArchitecture) +
                             " (Ampere) or later; use a newer GPU, or the CPU");
  }
  cudaFuncAttributes attributes;
  const cudaError_t loaded = cudaFuncGetAttributes(&attributes, probe_kernel);
  if (loaded == cudaErrorNoKernelImageForDevice || loaded == cudaErrorInvalidDeviceFunction) {
    cudaGetLastError();
    throw std::runtime_error("this build of ssmrt has no kernels for the " + name +
                             " (compute capability " + dotted(architecture) +
                             "); build it again without SSMRT_CUDA_CODE");
  }
  check(loaded, "loading the kernels for this GPU");
  return {ordinal,
          architecture,
          properties.multiProcessorCount,
          static_cast<int>(properties.sharedMemPerBlockOptin),
          properties.l2CacheSize,
          name,
          architecture == 90 && attributes.maxThreadsPerBlock == kHopperThreads};
}

void probe(int ordinal) {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaErrorNoDevice) {
    check(status, "looking for a GPU");
  }
  if (ordinal < 0 || ordinal >= count) {
    throw std::runtime_error("there is no GPU " + std::to_string(ordinal) + ", since CUDA sees " +
                             std::to_string(count) + "; check nvidia-smi and CUDA_VISIBLE_DEVICES");
  }
  const DeviceGuard guard(ordinal);
  query_device(ordinal);
  probe_kernel<<<1, 1, 0, cudaStreamPerThread>>>();
  check(cudaGetLastError(), "launching a kernel");
  check(cudaStreamSynchronize(cudaStreamPerThread), "running a kernel");
}

}  // namespace ssmrt::cuda
