// Exceptions, as the C interface reports them.
#pragma once

#include <string>

#include "capi/ssmrt.h"
#include "core/call.h"

namespace ssmrt {

inline thread_local std::string last_error;

template <class Work>
SsmrtStatus status_of(const Work& work) noexcept {
  try {
    work();
    return SSMRT_OK;
  } catch (const InvalidArgument& error) {
    last_error = error.what();
    return SSMRT_INVALID_ARGUMENT;
  } catch (const std::exception& error) {
    last_error = error.what();
    return SSMRT_FAILED;
  }
}

}  // namespace ssmrt
