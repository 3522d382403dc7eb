#include <string>

#include "capi/status.h"
#include "cpu/kernels.h"
#include "registry.h"
#if SSMRT_CUDA
#include "cuda/runtime/context.h"
#endif

namespace ssmrt {
namespace {

std::string describe() {
  std::string types;
  for (const RegisteredOp& op : registered_ops()) {
    types += std::string(types.empty() ? "\"" : ", \"") + op.schema.type + '"';
  }
  std::string json = R"({"version": ")" SSMRT_VERSION R"(", "simd": ")";
  json += cpu::simd_level();
#if SSMRT_CUDA
  json += R"(", "cuda_built": true, "gpu_count": )" + std::to_string(cuda::device_count());
  json += R"(, "ops": {"CUDAExecutionProvider": [)" + types + "], ";
#else
  json += R"(", "cuda_built": false, "gpu_count": 0, "ops": {)";
#endif
  return json + R"("CPUExecutionProvider": [)" + types + "]}}";
}

}  // namespace
}  // namespace ssmrt

const char* ssmrt_describe(void) {
  static const std::string kDescription = ssmrt::describe();
  return kDescription.c_str();
}

SsmrtStatus ssmrt_probe_gpu([[maybe_unused]] int32_t ordinal) {
  return ssmrt::status_of([&] {
#if SSMRT_CUDA
    ssmrt::cuda::probe(ordinal);
#else
    throw std::runtime_error(
        "this build of ssmrt has no CUDA kernels; put nvcc on the PATH and reinstall it");
#endif
  });
}
