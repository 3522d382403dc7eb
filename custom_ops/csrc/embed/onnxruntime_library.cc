#include "embed/onnxruntime_library.h"

#include <cstdlib>
#include <filesystem>
#include <mutex>

#include "ort/host.h"

#ifdef _WIN32
#ifndef NOMINMAX
#define NOMINMAX
#endif
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace ssmrt::embed {
namespace {

namespace fs = std::filesystem;

constexpr const char* kEntryPoint = "OrtGetApiBase";

#ifdef _WIN32
constexpr const char* kSystemName = "onnxruntime.dll";
constexpr std::string_view kNamePrefix = "onnxruntime.dll";

void* entry_of(HMODULE library) {
  return library ? reinterpret_cast<void*>(GetProcAddress(library, kEntryPoint)) : nullptr;
}
void* loaded_entry() { return entry_of(GetModuleHandleA(kSystemName)); }
void* load_entry(const fs::path& path) { return entry_of(LoadLibraryW(path.c_str())); }

fs::path own_path() {
  HMODULE self = nullptr;
  GetModuleHandleExA(
      GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT,
      kEntryPoint, &self);
  std::wstring path(32768, 0);
  return path.substr(0, GetModuleFileNameW(self, path.data(), 32768));
}
#else
#ifdef __APPLE__
constexpr const char* kSystemName = "libonnxruntime.dylib";
#else
constexpr const char* kSystemName = "libonnxruntime.so.1";
#endif
constexpr std::string_view kNamePrefix = "libonnxruntime.";

void* entry_of(void* library) { return library ? dlsym(library, kEntryPoint) : nullptr; }
void* loaded_entry() { return entry_of(dlopen(kSystemName, RTLD_NOW | RTLD_NOLOAD)); }
void* load_entry(const fs::path& path) { return entry_of(dlopen(path.c_str(), RTLD_NOW)); }

fs::path own_path() {
  Dl_info self{};
  return dladdr(kEntryPoint, &self) ? self.dli_fname : "";
}
#endif

// onnxruntime's own builds report usage over the network unless this is set before they start.
void disable_telemetry() {
  static char setting[] = "ORT_DISABLE_TELEMETRY=1";
  if (!std::getenv("ORT_DISABLE_TELEMETRY")) putenv(setting);
}

// From site-packages/ssmrt/lib to the library in onnxruntime's wheel.
void* entry_in_environment() {
  std::error_code absent;
  const fs::path packages =
      fs::canonical(own_path().parent_path(), absent).parent_path().parent_path();
  if (absent) return nullptr;
  for (const auto& file : fs::directory_iterator(packages / "onnxruntime" / "capi", absent)) {
    if (file.path().filename().u8string().rfind(kNamePrefix, 0) == 0) return load_entry(file);
  }
  return nullptr;
}

}  // namespace

void use_onnxruntime(const OrtApiBase& base) {
  OrtStatus* const refusal = ort::connect(base);
  if (!refusal) return;
  const std::string message = base.GetApi(1)->GetErrorMessage(refusal);
  base.GetApi(1)->ReleaseStatus(refusal);
  throw Unsupported(message);
}

const OrtApiBase& require_onnxruntime() {
  static std::mutex mutex;
  const std::lock_guard<std::mutex> lock(mutex);
  if (const OrtApiBase* base = ort::connected()) return *base;
  disable_telemetry();
  void* entry = loaded_entry();
  if (!entry) entry = entry_in_environment();
  if (!entry) entry = load_entry(kSystemName);
  if (!entry) {
    throw Unsupported(std::string(kSystemName) + " was not found; link onnxruntime 1.24 or " +
                      "later, or put it where the system's loader looks");
  }
  use_onnxruntime(*reinterpret_cast<decltype(&OrtGetApiBase)>(entry)());
  return *ort::connected();
}

}  // namespace ssmrt::embed
