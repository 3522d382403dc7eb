#include "ort/host.h"

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <thread>

#include "core/tasks.h"

namespace ssmrt::ort {

namespace {

std::atomic<const OrtApiBase*> host{nullptr};

}  // namespace

OrtStatus* connect(const OrtApiBase& base) {
  std::string message;
  if (const OrtApi* api = base.GetApi(ORT_API_VERSION)) {
    static std::once_flag once;
    std::call_once(once, [&] {
      Ort::InitApi(api);
      host = &base;
    });
    if (api == &Ort::GetApi()) return nullptr;
    message = "this process already runs the ssmrt library on another copy of onnxruntime";
  } else {
    message = "ssmrt needs onnxruntime 1." + std::to_string(ORT_API_VERSION) +
              " or later, but this is " + base.GetVersionString();
  }
  return base.GetApi(1)->CreateStatus(ORT_FAIL, message.c_str());
}

const OrtApiBase* connected() { return host; }

bool is_at_least(int minor) {
  const std::string_view version = connected()->GetVersionString();
  return version.rfind("1.", 0) != 0 || std::atoi(version.data() + 2) >= minor;
}

files::Metadata entries_of(const Ort::ModelMetadata& metadata) {
  const Ort::AllocatorWithDefaultOptions allocator;
  files::Metadata entries;
  for (const auto& key : metadata.GetCustomMetadataMapKeysAllocated(allocator)) {
    entries[key.get()] = metadata.LookupCustomMetadataMapAllocated(key.get(), allocator).get();
  }
  return entries;
}

int stated_threads(const Ort::KeyValuePairs& entries) {
  const char* stated = entries.GetValue("ssmrt.threads");
  const long threads = stated ? std::strtol(stated, nullptr, 10) : 0;
  return std::clamp<long>(threads > 0 ? threads : std::thread::hardware_concurrency(), 1, 1024);
}

void run_on_session_pool(const void* context, size_t count, void (*task)(void*, size_t),
                         void* data) {
  Tasks tasks(task, data);
  Ort::ThrowOnError(Ort::GetApi().KernelContext_ParallelFor(
      static_cast<const OrtKernelContext*>(context), Tasks::run, count, 0, &tasks));
  tasks.rethrow();
}

// A decode step calls this a thousand times, so it uses the one API call that allocates nothing.
Tensor describe(const OrtValue* value) {
  ONNXTensorElementDataType type;
  const int64_t* sizes = nullptr;
  size_t rank = 0;
  Ort::ThrowOnError(
      Ort::GetApi().GetTensorElementTypeAndShapeDataReference(value, &type, &sizes, &rank));
  return {Ort::ConstValue(value).GetTensorRawData(), static_cast<DType>(type), Shape(sizes, rank)};
}

}  // namespace ssmrt::ort
