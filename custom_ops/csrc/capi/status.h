// Exceptions, as the C API reports them.
#pragma once

#include <algorithm>
#include <cstring>
#include <new>

#include "executor/device.h"
#include "include/ssmrt.h"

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

}  // namespace ssmrt
