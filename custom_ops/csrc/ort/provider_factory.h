// Giving the provider to one session, without offering it to any other.
#pragma once

#include "include/ssmrt/ssmrt.h"
#include "ort/api.h"

namespace ssmrt::ort {

// Adds the provider if the entry ssmrt.provider.device of `options` names one of its devices.
// Registering it with onnxruntime instead would put it first in every session of the process that
// chooses its providers by policy.
void add_requested_provider(OrtSessionOptions* options);

}  // namespace ssmrt::ort

extern "C" SSMRT_EXPORT OrtStatus* ORT_API_CALL RegisterCustomOps(OrtSessionOptions* options,
                                                                  const OrtApiBase* base);
