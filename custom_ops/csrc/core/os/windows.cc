#include <windows.h>

#include <mutex>
#include <vector>

#include "core/os.h"

namespace ssmrt::os {
namespace {

// onnxruntime unloads the library with a session's options, while threads that ran its kernels live
// on with thread-local objects to destroy. This does what `-z nodelete` does on Linux.
[[maybe_unused]] const bool kIsPinned = [] {
  HMODULE self;
  return GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_PIN | GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS,
                            reinterpret_cast<LPCWSTR>(&environment_variable), &self);
}();

}  // namespace

// getenv answers in the ANSI code page, from a copy that misses the changes of any host program
// with another C runtime, such as Python.
std::string environment_variable(const char* name) {
  constexpr DWORD kLongest = 32767;
  std::wstring value(kLongest, L'\0');
  value.resize(
      GetEnvironmentVariableW(std::filesystem::path(name).c_str(), value.data(), kLongest));
  return std::filesystem::path(value).u8string();
}

std::filesystem::path user_cache_folder() {
  return std::filesystem::u8path(environment_variable("LOCALAPPDATA"));
}

// The C runtime appends by seeking and then writing, which two processes can do at one place.
bool append_to_file(const std::filesystem::path& path, std::string_view text) {
  const HANDLE file = CreateFileW(path.c_str(), FILE_APPEND_DATA,
                                  FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE, nullptr,
                                  OPEN_ALWAYS, FILE_ATTRIBUTE_NORMAL, nullptr);
  if (file == INVALID_HANDLE_VALUE) return false;
  DWORD written = 0;
  WriteFile(file, text.data(), static_cast<DWORD>(text.size()), &written, nullptr);
  return CloseHandle(file) && written == text.size();
}

void sync_to_disk(const std::filesystem::path& path) {
  const HANDLE file = CreateFileW(path.c_str(), GENERIC_WRITE, FILE_SHARE_READ, nullptr,
                                  OPEN_EXISTING, FILE_ATTRIBUTE_NORMAL, nullptr);
  const DWORD error = file == INVALID_HANDLE_VALUE || !FlushFileBuffers(file) ? GetLastError() : 0;
  if (file != INVALID_HANDLE_VALUE) CloseHandle(file);
  if (error) throw std::system_error(static_cast<int>(error), std::system_category());
}

void copy_permissions(const std::filesystem::path& from, const std::filesystem::path& to) {
  DWORD size = 0;
  GetFileSecurityW(from.c_str(), DACL_SECURITY_INFORMATION, nullptr, 0, &size);
  std::vector<char> descriptor(size);
  if (GetFileSecurityW(from.c_str(), DACL_SECURITY_INFORMATION, descriptor.data(), size, &size)) {
    SetFileSecurityW(to.c_str(), DACL_SECURITY_INFORMATION, descriptor.data());
  }
}

}  // namespace ssmrt::os

// std::call_once passes its function through these variables. MinGW's libstdc++ has them only in
// GCC's emulated thread-local storage, and Clang's code looks for them in that of Windows.
// Emulating ours too would free each thread_local object's memory before its destructor has run.
#if defined(__GLIBCXX__) && defined(_GLIBCXX_HAVE_TLS)
namespace std {
__thread void* __once_callable;
__thread void (*__once_call)();
extern "C" void __once_proxy() { __once_call(); }
}  // namespace std
#endif
