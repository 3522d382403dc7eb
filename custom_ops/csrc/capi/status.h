// What the functions of the C API share: checking arguments, and turning exceptions into statuses.
#pragma once

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <new>

#include "core/api_errors.h"
#include "executor/device.h"
#include "files/metadata.h"
#include "include/ssmrt/ssmrt.h"

namespace ssmrt {

// A fixed buffer, so that reporting a lack of memory needs none.
inline thread_local char last_error[2048];

inline SsmrtStatus failed(SsmrtStatus status, const char* message) noexcept {
  std::strncpy(last_error, message, sizeof last_error - 1);
  return status;
}

template <class Work>
SsmrtStatus status_of(const Work& work) noexcept {
  try {
    work();
    return SSMRT_OK;
  } catch (const InvalidArgument& error) {
    return failed(SSMRT_INVALID_ARGUMENT, error.what());
  } catch (const Unsupported& error) {
    return failed(SSMRT_UNSUPPORTED, error.what());
  } catch (const OutOfRange& error) {
    return failed(SSMRT_OUT_OF_RANGE, error.what());
  } catch (const FileError& error) {
    return failed(SSMRT_FILE_ERROR, error.what());
  } catch (const ContextFull& error) {
    return failed(SSMRT_OUT_OF_MEMORY, error.what());
  } catch (const graph::OutOfMemory& error) {
    return failed(SSMRT_OUT_OF_MEMORY, error.what());
  } catch (const std::bad_alloc&) {
    return failed(SSMRT_OUT_OF_MEMORY, "cannot allocate memory on the host");
  } catch (const std::exception& error) {
    return failed(SSMRT_FAILED, error.what());
  }
}

// What a caller's pointer points to.
template <class T>
T& required(T* pointer, const char* name) {
  if (!pointer) throw InvalidArgument(std::string(name) + " must not be NULL");
  return *pointer;
}

// Sets `*result` to what `make` returns, or to NULL if that throws.
template <class Result, class Make>
SsmrtStatus produce(Result** result, const Make& make) noexcept {
  return status_of([&] {
    required(result, "the result") = nullptr;
    *result = make();
  });
}

inline void require_api_version(uint32_t version) {
  if (version == SSMRT_API_VERSION) return;
  throw Unsupported("the caller uses version " + std::to_string(version) +
                    " of the C API and this library has version " +
                    std::to_string(SSMRT_API_VERSION) + "; rebuild against its header");
}

inline std::filesystem::path path_from(const char* text) {
  return std::filesystem::u8path(&required(text, "path"));
}

// NULL if there is no such entry.
inline const char* find_entry(const files::Metadata& metadata, const char* key) {
  const auto found = metadata.find(&required(key, "key"));
  return found == metadata.end() ? nullptr : found->second.c_str();
}

}  // namespace ssmrt
