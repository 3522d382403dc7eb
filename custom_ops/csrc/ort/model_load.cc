// ssmrt_model_load: a session on our own provider, for a caller that has none.
#include <filesystem>

#include "capi/status.h"
#include "generation/model.h"
#include "ort/host.h"
#include "ort/provider_factory.h"

namespace ssmrt::ort {
namespace {

// The process's own, if it has one. It is never freed, as the provider's devices stay bound to it.
Ort::Env& environment() {
  static Ort::Env* const kEnvironment = new Ort::Env(ORT_LOGGING_LEVEL_FATAL, "ssmrt");
  return *kEnvironment;
}

void load(generation::Model& model, const OrtApiBase& base, const std::filesystem::path& path,
          const std::string& device) {
  if (OrtStatus* too_old = connect(base)) {
    const std::string message = base.GetApi(1)->GetErrorMessage(too_old);
    base.GetApi(1)->ReleaseStatus(too_old);
    throw Unsupported(message);
  }
  model.require_unused();
  if (!std::filesystem::is_regular_file(path)) {
    throw InvalidArgument(path.string() + " is not a file; give an export's model.onnx");
  }
  const std::string place = device == "cpu" ? "host" : device == "cuda" ? "cuda:0" : device;
  model.copies_weights = true;
  Ort::Env& shared = environment();
  Ort::SessionOptions options;
  options.SetIntraOpNumThreads(1);  // contexts have their own threads
  options.SetLogSeverityLevel(ORT_LOGGING_LEVEL_FATAL);
  options.SetGraphOptimizationLevel(ORT_DISABLE_ALL);
  options.AddConfigEntry("session.disable_cpu_ep_fallback", "1");
  options.AddConfigEntry("ssmrt.provider.device", place.c_str());
  options.AddConfigEntry("ep.ssmrtexecutionprovider.model", model.id().c_str());
  std::shared_ptr<Ort::Session> session;
  try {
    Ort::ThrowOnError(RegisterCustomOps(options, &base));
    session = std::make_shared<Ort::Session>(shared, path.c_str(), options);
  } catch (const Ort::Exception& error) {
    model.throw_if_refused();
    if (error.GetOrtErrorCode() == ORT_INVALID_ARGUMENT) throw InvalidArgument(error.what());
    throw;
  }
  model.signature();  // throws for any other kind of model
  model.own(session);
}

}  // namespace
}  // namespace ssmrt::ort

SsmrtStatus ssmrt_model_load(SsmrtModel* model, const OrtApiBase* onnxruntime, const char* path,
                             const char* device) {
  using namespace ssmrt;
  return status_of([&] {
    ort::load(*required(model, "model").model, required(onnxruntime, "onnxruntime"),
              std::filesystem::u8path(&required(path, "path")), &required(device, "device"));
  });
}
