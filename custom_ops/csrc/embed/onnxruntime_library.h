// Finding the onnxruntime that a caller of the C API runs on.
#pragma once

#include "ort/api.h"

namespace ssmrt::embed {

// Both throw Unsupported if there is none that can be used. ssmrt.h has the order of the search.
void use_onnxruntime(const OrtApiBase& base);
const OrtApiBase& require_onnxruntime();

}  // namespace ssmrt::embed
