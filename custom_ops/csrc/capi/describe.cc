#include <string>

#include "capi/internal.h"
#include "capi/status.h"
#include "core/json.h"
#include "cpu/kernels.h"
#include "registry.h"
#if SSMRT_CUDA
#include "cuda/runtime/context.h"
#endif

namespace ssmrt {
namespace {

std::string describe(const Schema& schema) {
  const auto name = [](const auto& part) { return json::quoted(part.name); };
  const auto state = [](const OutputPort& port) {
    return port.is_state ? json::quoted(port.like) : "null";
  };
  return json::quoted(schema.type) + R"(: {"inputs": [)" + json::joined(schema.inputs, name) +
         R"(], "attributes": [)" + json::joined(schema.defaults, name) + R"(], "updates": [)" +
         json::joined(schema.outputs, state) + "]}";
}

std::string describe() {
  const std::string types = json::joined(
      registered_ops(), [](const RegisteredOp& op) { return json::quoted(op.schema.type); });
  const std::string schemas =
      json::joined(registered_ops(), [](const RegisteredOp& op) { return describe(op.schema); });
  std::string text = R"({"version": ")" SSMRT_VERSION R"(", "simd": ")";
  text += cpu::simd_level();
#if SSMRT_CUDA
  text += R"(", "cuda_built": true, "gpu_count": )" + std::to_string(cuda::device_count());
  text += R"(, "ops": {"CUDAExecutionProvider": [)" + types + "], ";
#else
  text += R"(", "cuda_built": false, "gpu_count": 0, "ops": {)";
#endif
  return text + R"("CPUExecutionProvider": [)" + types + R"(]}, "schemas": {)" + schemas + "}}";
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
