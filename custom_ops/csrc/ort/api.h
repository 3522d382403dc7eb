// onnxruntime's API. Nothing of onnxruntime is linked: the host hands over its function table.
#pragma once

#define ORT_API_MANUAL_INIT
#include <onnxruntime_cxx_api.h>

#include "core/call.h"

namespace ssmrt::ort {

// Runs `action`, and turns what it throws into a status: no exception may cross the C API.
template <typename Action>
OrtStatus* to_status(Action&& action) noexcept {
  try {
    action();
    return nullptr;
  } catch (const InvalidArgument& error) {
    return Ort::GetApi().CreateStatus(ORT_INVALID_ARGUMENT, error.what());
  } catch (const std::exception& error) {
    return Ort::GetApi().CreateStatus(ORT_RUNTIME_EXCEPTION, error.what());
  }
}

}  // namespace ssmrt::ort
