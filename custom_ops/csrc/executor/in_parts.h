// A fused layer on quantised weights as three kernels, for a device that cannot run it as one.
#pragma once

#include "ops/fused.h"
#include "ops/quantized_linear.h"
#include "ops/rms_norm.h"
#include "tune/candidate.h"

namespace ssmrt::graph {

// `allocate(bytes)` gives memory that lasts for the call, and `run(arguments)` runs a kernel.
template <class Allocate, class Run>
void run_in_parts(const Linear& layer, const Allocate& allocate, const Run& run) {
  const DType type = layer.x.type;
  Rows x{layer.x.data, layer.x.stride};
  if (layer.norm.present) {
    const RmsNorm norm = layer.norm_into(allocate(layer.rows * layer.inputs * size_of(type)));
    run(norm);
    x = {norm.y, layer.inputs};
  }
  void* const product = allocate(layer.rows * layer.features * size_of(type));
  run(QuantizedLinear{type, layer.rows, layer.inputs, layer.features, x, layer.tiles,
                      static_cast<const float*>(layer.projection.bias), product});
  run(Pointwise{layer.rows,
                layer.features,
                {product, type, layer.features},
                layer.other,
                layer.y,
                nullptr,
                layer.epilogue});
}

}  // namespace ssmrt::graph
