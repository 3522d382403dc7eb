#include "ort/kernel.h"

#include <type_traits>

#include "cpu/kernels.h"
#include "ort/host.h"
#if SSMRT_CUDA
#include "cuda/context.h"
#endif

namespace ssmrt::ort {
namespace {

// Replaces `value` with the node's attribute, if it has one of that name and type.
template <typename T>
void read_attribute(const OrtKernelInfo* info, const char* name, T& value) {
  const OrtApi& api = Ort::GetApi();
  const auto found = [](OrtStatus* status) { return Ort::Status(status).IsOK(); };
  size_t size = 0;
  if constexpr (std::is_same_v<T, int64_t>) {
    if (T given; found(api.KernelInfoGetAttribute_int64(info, name, &given))) value = given;
  } else if constexpr (std::is_same_v<T, float>) {
    if (T given; found(api.KernelInfoGetAttribute_float(info, name, &given))) value = given;
  } else if constexpr (std::is_same_v<T, std::string>) {
    if (found(api.KernelInfoGetAttribute_string(info, name, nullptr, &size))) {
      value = Ort::ConstKernelInfo(info).GetAttribute<std::string>(name);
    }
  } else if (found(api.KernelInfoGetAttributeArray_int64(info, name, nullptr, &size)) && size) {
    value = Ort::ConstKernelInfo(info).GetAttributes<int64_t>(name);
  }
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
    std::visit([&](auto& value) { read_attribute(info, attribute.name, value); }, attribute.value);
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
