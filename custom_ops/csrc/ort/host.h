// What the custom ops and the provider both ask of onnxruntime.
#pragma once

#include "files/metadata.h"
#include "ort/api.h"

namespace ssmrt::ort {

// Takes the host's function table. The result is null, or says why this onnxruntime cannot be used.
OrtStatus* connect(const OrtApiBase& base);
// The onnxruntime that has been connected, or null.
const OrtApiBase* connected();

// Whether the connected onnxruntime is release 1.`minor` or a later one.
bool is_at_least(int minor);

files::Metadata entries_of(const Ort::ModelMetadata& metadata);

// A kernel cannot ask for the size of the thread pool, so a session may state it in an entry.
int stated_threads(const Ort::KeyValuePairs& entries);

// For cpu::Context, whose pool is an OrtKernelContext.
void run_on_session_pool(const void* context, size_t count, void (*task)(void*, size_t),
                         void* data);

Tensor describe(const OrtValue* value);

}  // namespace ssmrt::ort
