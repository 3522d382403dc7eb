// What the GEMV kernels do around the multiplication: the RMSNorm prologue and the epilogue.
#pragma once

#include "cuda/gemm/epilogue.cuh"
#include "ops/gemm.h"

namespace ssmrt::cuda {

// kCount elements of a row, as stored.
template <class T, int kCount>
using Elements = std::conditional_t<kCount == 1, T, Vector<T, kCount>>;

template <class Stored, int kCount>
__device__ __forceinline__ void upcast(const Stored& stored, float (&values)[kCount]) {
  if constexpr (kCount == 1) {
    values[0] = to_float(stored);
  } else {
    stored.upcast(values);
  }
}

// kCount elements of a token's input to the prologue. All operands are loaded before any is used.
template <class T, int kCount>
class PrologueInput {
 public:
  __device__ __forceinline__ void load(const Gemm& gemm, int64_t token, int64_t at) {
    const InputNorm& norm = gemm.norm;
    x_ = *reinterpret_cast<const Elements<T, kCount>*>(element<T>(gemm.x, token, at));
    if (norm.residual) load_floats(norm.residual + token * gemm.k + at, residual_);
    if (norm.gate.data)
      gate_ = *reinterpret_cast<const Elements<T, kCount>*>(element<T>(norm.gate, token, at));
    if (norm.weight) load_floats(norm.weight + at, weight_);
  }

  // Applies all of the norm but its divisor. Returns the sum of squares.
  __device__ __forceinline__ float use(const Gemm& gemm, int64_t token, int64_t at, bool keeps_sum,
                                       float (&values)[kCount]) const {
    const InputNorm& norm = gemm.norm;
    upcast(x_, values);
    if (norm.residual) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] += residual_[i];
      if (keeps_sum) store_floats(norm.sum + token * gemm.k + at, values);
    }
    if (norm.gate.data) {
      float gate[kCount];
      upcast(gate_, gate);
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] *= silu(gate[i]);
    }
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      squares = fmaf(values[i], values[i], squares);
      if (norm.weight) values[i] *= weight_[i];
    }
    return squares;
  }

 private:
  Elements<T, kCount> x_, gate_;
  float residual_[kCount], weight_[kCount];
};

__device__ __forceinline__ float norm_factor(const Gemm& gemm, float squares) {
  return gemm.norm.present ? rsqrtf(squares / gemm.k + gemm.norm.eps) : 1.0f;
}

// One element of the output. Its operands are loaded well before its product is known.
template <class T>
class OutputElement {
 public:
  __device__ __forceinline__ void load_biases(const Gemm& gemm, int64_t feature) {
    const auto bias_of = [&](const Projection& projection) {
      if (!projection.bias) return 0.0f;
      return gemm.quantized.data ? static_cast<const float*>(projection.bias)[feature]
                                 : to_float(static_cast<const T*>(projection.bias)[feature]);
    };
    biases_[0] = bias_of(gemm.projection);
    biases_[1] = bias_of(gemm.second);
  }

  __device__ __forceinline__ void load_other(const Gemm& gemm, int64_t token, int64_t feature) {
    read(gemm.other, token, feature, other_);
  }

  __device__ __forceinline__ float store(const Gemm& gemm, int64_t token, int64_t feature,
                                         float product, float second_product) const {
    const float other = gemm.second.weight ? second_product + biases_[1] : other_[0];
    const float value = evaluate(gemm.epilogue, product + biases_[0], other);
    write(gemm.y, token, feature, {value});
    return value;
  }

 private:
  float biases_[2], other_[1] = {};
};

}  // namespace ssmrt::cuda
