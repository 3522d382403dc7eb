// Opening a file in onnxruntime for a caller that has no session, as runtime/ort does for Python.
#pragma once

#include "embed/module.h"
#include "generation/model.h"

namespace ssmrt::embed {

// On our provider, which compiles the whole graph.
std::shared_ptr<generation::Model> open_language_model(const std::filesystem::path& path,
                                                       const std::string& device);

// On onnxruntime's provider for the device, with our kernels as custom ops.
std::shared_ptr<Module> open_module(const std::filesystem::path& path, const std::string& device,
                                    int threads);

}  // namespace ssmrt::embed
