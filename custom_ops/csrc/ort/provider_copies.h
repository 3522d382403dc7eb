// The kernels of MemcpyFromHost and MemcpyToHost, which onnxruntime puts between a GPU's nodes and
// the CPU's. Its own stand-ins for them crash in a session that also has its CUDA provider.
#pragma once

#include "executor/device.h"
#include "ort/api.h"

namespace ssmrt::ort {

// Between any two memories. It is complete on return.
void copy_tensor(graph::Device& device, const OrtValue* from, OrtValue* to);

Ort::KernelRegistry copy_kernels(graph::Device& device);

}  // namespace ssmrt::ort
