#include "ort/provider_copies.h"

#include "ort/provider.h"

namespace ssmrt::ort {
namespace {

// The copy waits for CUDA's default stream, and is complete on return.
class CopyKernel : public OrtKernelImpl {
 public:
  explicit CopyKernel(graph::Device& device) : OrtKernelImpl{}, device_(device) {
    ort_version_supported = ORT_API_VERSION;
    Compute = [](OrtKernelImpl* self, OrtKernelContext* context) noexcept {
      return to_status([&] { static_cast<CopyKernel*>(self)->copy(Ort::KernelContext(context)); });
    };
    Release = [](OrtKernelImpl* self) noexcept { delete static_cast<CopyKernel*>(self); };
  }

 private:
  void copy(const Ort::KernelContext& node) {
    const Ort::ConstValue from = node.GetInput(0);
    if (!from.IsTensor()) {
      throw Unsupported("a sequence cannot pass between the GPU and the CPU here; use cuda:nodes");
    }
    copy_tensor(device_, from, node.GetOutput(0, from.GetTensorTypeAndShapeInfo().GetShape()));
  }

  graph::Device& device_;
};

}  // namespace

void copy_tensor(graph::Device& device, const OrtValue* from, OrtValue* to) {
  const size_t bytes = Ort::ConstValue(from).GetTensorSizeInBytes();
  if (bytes == 0) return;
  const void* source = Ort::ConstValue(from).GetTensorRawData();
  void* target = Ort::UnownedValue(to).GetTensorMutableRawData();
  if (!source || !target) {
    throw graph::OutOfMemory("an input or output", static_cast<double>(bytes));
  }
  if (source != target) device.copy(target, source, bytes);
}

Ort::KernelRegistry copy_kernels(graph::Device& device) {
  const auto create = [](void* state, const OrtKernelInfo*, OrtKernelImpl** kernel) {
    return to_status([&] { *kernel = new CopyKernel(*static_cast<graph::Device*>(state)); });
  };
  Ort::KernelRegistry registry;
  for (const bool is_to_host : {false, true}) {
    Ort::KernelDefBuilder kernel;
    kernel.SetOperatorType(is_to_host ? "MemcpyToHost" : "MemcpyFromHost")
        .SetDomain("")
        .SetSinceVersion(1, 1)
        .SetExecutionProvider(kProviderName);
    is_to_host ? kernel.SetOutputMemType(0, OrtMemTypeCPUOutput)
               : kernel.SetInputMemType(0, OrtMemTypeCPUInput);
    Ort::ThrowOnError(registry.AddKernel(kernel.Build(), create, &device));
  }
  return registry;
}

}  // namespace ssmrt::ort
