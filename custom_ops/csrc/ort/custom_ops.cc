// RegisterCustomOps: one concrete op for each of our ops, providers and activation types.
#include <deque>

#include "capi/internal.h"
#include "ort/host.h"
#include "ort/kernel.h"
#include "ort/provider_factory.h"
#include "registry.h"

namespace ssmrt::ort {
namespace {

constexpr const char* kDomain = "ai.ssmrt";

OrtCustomOpInputOutputCharacteristic characteristic(const Port& port) {
  return port.presence == Presence::kOptional ? INPUT_OUTPUT_OPTIONAL : INPUT_OUTPUT_REQUIRED;
}

// It has no shape function, because onnxruntime then takes every output for float. Exported files
// carry the shapes instead.
class CustomOp : public OrtCustomOp {
 public:
  CustomOp(const RegisteredOp& op, Provider provider, DType activations)
      : OrtCustomOp{}, op_(op), provider_(provider), activations_(activations) {
    version = ORT_API_VERSION;
    describe_node();
    describe_inputs();
    describe_outputs();
    CreateKernelV2 = [](Base op, const OrtApi*, const OrtKernelInfo* info, void** kernel) {
      return to_status([&] { *kernel = new Kernel(self(op).op_, self(op).provider_, info); });
    };
    KernelComputeV2 = [](void* kernel, OrtKernelContext* context) {
      return to_status([&] { static_cast<const Kernel*>(kernel)->compute(context); });
    };
    KernelDestroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
  }

 private:
  using Base = const OrtCustomOp*;
  static const CustomOp& self(Base op) { return *static_cast<const CustomOp*>(op); }
  static const Schema& schema(Base op) { return self(op).op_.schema; }
  static ONNXTensorElementDataType type(Base op, const Port& port) {
    return static_cast<ONNXTensorElementDataType>(port.type(self(op).activations_));
  }

  void describe_node() {
    GetName = [](Base op) { return schema(op).type; };
    GetExecutionProviderType = [](Base op) {
      return self(op).provider_ == Provider::kCuda ? "CUDAExecutionProvider"
                                                   : "CPUExecutionProvider";
    };
    GetStartVersion = [](Base) { return 1; };
    GetEndVersion = [](Base) { return INT32_MAX; };
  }

  void describe_inputs() {
    GetInputTypeCount = [](Base op) { return schema(op).inputs.size(); };
    GetInputType = [](Base op, size_t i) { return type(op, schema(op).inputs[i]); };
    GetInputCharacteristic = [](Base op, size_t i) { return characteristic(schema(op).inputs[i]); };
    GetInputMemoryType = [](Base op, size_t i) {
      const bool indices = schema(op).inputs[i].holds == Holds::kIndices;
      return indices && self(op).provider_ == Provider::kCuda ? OrtMemTypeCPUInput
                                                              : OrtMemTypeDefault;
    };
  }

  void describe_outputs() {
    GetOutputTypeCount = [](Base op) { return schema(op).outputs.size(); };
    GetOutputType = [](Base op, size_t i) { return type(op, schema(op).outputs[i]); };
    GetOutputCharacteristic = [](Base op, size_t i) {
      return characteristic(schema(op).outputs[i]);
    };
  }

  const RegisteredOp& op_;
  Provider provider_;
  DType activations_;
};

// Sessions keep pointers into the domain, so it lives as long as the library.
OrtCustomOpDomain* make_domain() {
  static std::deque<CustomOp> ops;
  Ort::CustomOpDomain domain(kDomain);
  for (const RegisteredOp& op : registered_ops()) {
    for (DType activations : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
      if (activations != DType::kFloat32 && !op.schema.takes_activations()) continue;
      domain.Add(&ops.emplace_back(op, Provider::kCpu, activations));
      if (op.run_on_cuda) domain.Add(&ops.emplace_back(op, Provider::kCuda, activations));
    }
  }
  return domain.release();
}

}  // namespace
}  // namespace ssmrt::ort

extern "C" SSMRT_EXPORT OrtStatus* ORT_API_CALL RegisterCustomOps(OrtSessionOptions* options,
                                                                  const OrtApiBase* base) {
  using namespace ssmrt::ort;
  if (OrtStatus* too_old = connect(*base)) return too_old;
  return to_status([&] {
    static OrtCustomOpDomain* const kOps = make_domain();
    Ort::ThrowOnError(Ort::GetApi().AddCustomOpDomain(options, kOps));
    add_requested_provider(options);
  });
}
