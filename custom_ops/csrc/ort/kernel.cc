#include "ort/kernel.h"

#include <cstdlib>
#include <thread>
#include <type_traits>

#include "cpu/kernels.h"
#include "tasks.h"
#if SSMRT_CUDA
#include "cuda/context.h"
#endif

namespace ssmrt::ort {
namespace {

// A kernel cannot ask for the size of the pool, so a session may state it in this entry.
constexpr const char* kThreadsKey = "ssmrt.threads";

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

int read_threads(const OrtKernelInfo* info) {
  const Ort::KeyValuePairs entries = Ort::ConstKernelInfo(info).GetConfigEntries();
  const char* stated = entries.GetValue(kThreadsKey);
  const long threads = stated ? std::strtol(stated, nullptr, 10) : 0;
  return std::clamp<long>(threads > 0 ? threads : std::thread::hardware_concurrency(), 1, 1024);
}

// A decode step asks this a thousand times, so it takes the one way that allocates nothing.
Tensor describe(const OrtValue* value) {
  ONNXTensorElementDataType type;
  const int64_t* sizes = nullptr;
  size_t rank = 0;
  Ort::ThrowOnError(
      Ort::GetApi().GetTensorElementTypeAndShapeDataReference(value, &type, &sizes, &rank));
  return {Ort::ConstValue(value).GetTensorRawData(), static_cast<DType>(type), Shape(sizes, rank)};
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

void run_on_session_pool(const void* context, size_t count, void (*task)(void*, size_t),
                         void* data) {
  Tasks tasks(task, data);
  Ort::ThrowOnError(Ort::GetApi().KernelContext_ParallelFor(
      static_cast<const OrtKernelContext*>(context), Tasks::run, count, 0, &tasks));
  tasks.rethrow();
}

}  // namespace

Kernel::Kernel(const RegisteredOp& op, [[maybe_unused]] Provider provider,
               const OrtKernelInfo* info)
    : op_(op), attributes_(op.schema.defaults), threads_(read_threads(info)) {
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
