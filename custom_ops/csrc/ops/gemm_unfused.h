// A quantised GEMM as three kernels: its prologue, the multiplication and its epilogue.
#pragma once

#include "ops/gemm.h"
#include "ops/quantized_linear.h"
#include "ops/rms_norm.h"

namespace ssmrt {

// `allocate(bytes)` gives memory that lasts for the call. `multiply` runs a QuantizedLinear, and
// `run` the other two.
template <class Allocate, class Multiply, class Run>
void run_unfused(const Gemm& gemm, const Allocate& allocate, const Multiply& multiply,
                 const Run& run) {
  const DType type = gemm.x.type;
  Rows x{gemm.x.data, gemm.x.stride};
  if (gemm.norm.present) {
    const RmsNorm norm = gemm.norm_into(allocate(gemm.m * gemm.k * size_of(type)));
    run(norm);
    x = {norm.y, gemm.k};
  }
  const bool is_final =
      gemm.epilogue.is_identity() && gemm.y.type == type && gemm.y.stride == gemm.n;
  void* const product = is_final ? gemm.y.data : allocate(gemm.m * gemm.n * size_of(type));
  multiply(QuantizedLinear{type, gemm.m, gemm.k, gemm.n, x, gemm.quantized,
                           static_cast<const float*>(gemm.projection.bias), product});
  if (is_final) return;
  run(Pointwise{
      gemm.m, gemm.n, {product, type, gemm.n}, gemm.other, gemm.y, nullptr, gemm.epilogue});
}

}  // namespace ssmrt
