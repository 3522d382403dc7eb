#include "ort/kernel.h"

#include <optional>

#include "cpu/kernels.h"
#include "ort/host.h"
#if SSMRT_CUDA
#include "cuda/runtime/context.h"
#endif

namespace ssmrt::ort {
namespace {

// onnxruntime answers alike for an attribute that is absent and one of another type, so each type
// is tried. An empty list counts as absent.
std::optional<AttributeValue> find_attribute(const OrtKernelInfo* info, const char* name) {
  const OrtApi& api = Ort::GetApi();
  const auto found = [](OrtStatus* status) { return Ort::Status(status).IsOK(); };
  if (int64_t given; found(api.KernelInfoGetAttribute_int64(info, name, &given))) return given;
  if (float given; found(api.KernelInfoGetAttribute_float(info, name, &given))) return given;
  size_t size = 0;
  if (found(api.KernelInfoGetAttribute_string(info, name, nullptr, &size))) {
    return Ort::ConstKernelInfo(info).GetAttribute<std::string>(name);
  }
  if (found(api.KernelInfoGetAttributeArray_int64(info, name, nullptr, &size)) && size) {
    return Ort::ConstKernelInfo(info).GetAttributes<int64_t>(name);
  }
  return std::nullopt;
}

class NodeCall final : public Call {
 public:
  NodeCall(const Schema& schema, const std::vector<Attribute>& attributes,
           OrtKernelContext* context)
      : schema_(schema), attributes_(attributes), context_(context) {}

  const std::vector<Attribute>& attributes() const override { return attributes_; }

  Tensor input(size_t index) override {
    if (index >= context_.GetInputCount()) return {};
    const Ort::ConstValue value = context_.GetInput(index);
    if (!value) return {};
    return describe(value);
  }

  void* output(size_t index, DType type, const Shape& shape) override {
    Ort::UnownedValue value{nullptr};
    if (index < context_.GetOutputCount()) {
      value = context_.GetOutput(index, shape.begin(), shape.rank());
    }
    if (!value || describe(value).type != type) {
      throw InvalidArgument(std::string(schema_.type) + ": the output " +
                            std::string(schema_.outputs[index].name) +
                            " is missing or has the wrong type");
    }
    return value.GetTensorMutableRawData();
  }

 private:
  const Schema& schema_;
  const std::vector<Attribute>& attributes_;
  Ort::KernelContext context_;
};

}  // namespace

Kernel::Kernel(const RegisteredOp& op, [[maybe_unused]] Provider provider,
               const OrtKernelInfo* info)
    : op_(op),
      attributes_(op.schema.defaults),
      threads_(stated_threads(Ort::ConstKernelInfo(info).GetConfigEntries())) {
  for (Attribute& attribute : attributes_) {
    const std::optional<AttributeValue> given = find_attribute(info, attribute.name);
    if (!given) continue;
    if (given->index() != attribute.value.index()) {
      throw InvalidArgument(std::string(op.schema.type) + ": the attribute " + attribute.name +
                            " has the wrong type");
    }
    attribute.value = *given;
  }
#if SSMRT_CUDA
  if (provider == Provider::kCuda) workspaces_ = cuda::shared_workspaces();
#endif
}

void Kernel::compute(OrtKernelContext* context) const {
  NodeCall call(op_.schema, attributes_, context);
#if SSMRT_CUDA
  if (workspaces_) {
    const Ort::KernelContext node(context);
    const cuda::DeviceGuard guard(node.GetInput(0).GetTensorMemoryInfo().GetDeviceId());
    cuda::Context on_stream(*workspaces_, node.GetGPUComputeStream());
    return op_.run_on_cuda(call, on_stream);
  }
#endif
  op_.run_on_cpu(call, {run_on_session_pool, context, threads_});
}

}  // namespace ssmrt::ort
