// A Function applied to several values, with one choice for all of them.
#pragma once

#include "cuda/gemm/epilogue.cuh"

namespace ssmrt::cuda {

// These two pass a NaN on.
__device__ __forceinline__ float max_or_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

__device__ __forceinline__ float min_or_nan(float a, float b) {
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// u (1 + tanh(u p(u^2))) / 2 for a quadratic p, in eight instructions. It is SiLU or one of the
// GELUs, depending on p, and is accurate enough for 16-bit results only.
struct TanhGate {
  float constant, linear, square;

  // The exact GELU's coefficients are a minimax fit, whose absolute error is 2.6e-5.
  static SSMRT_INLINE constexpr TanhGate of(Function function) {
    if (function == Function::kGelu) return {0.797507884f, 0.0370056460f, -3.51516788e-4f};
    if (function == Function::kGeluTanh) return {0.797884561f, 0.0356774081f, 0};
    return {function == Function::kQuickGelu ? 0.851f : 0.5f, 0, 0};
  }

  static SSMRT_INLINE constexpr bool computes(Function function) {
    return function == Function::kGelu || function == Function::kGeluTanh ||
           function == Function::kQuickGelu || function == Function::kSilu;
  }

  __device__ __forceinline__ float operator()(float u) const {
    const float t = fminf(u * u, 50.0f), half = 0.5f * u;  // beyond 50, the fit turns back
    return fmaf(half, approx_tanh(u * fmaf(t, fmaf(t, square, linear), constant)), half);
  }
};

// T is the type that the results will be rounded to, or float for full accuracy.
template <class T = float, int kCount>
__device__ __forceinline__ void activate(Function function, float (&values)[kCount]) {
  const auto each = [&](auto of) {
#pragma unroll
    for (float& value : values) value = of(value);
  };
  const auto attempt = [&](Function known) {
    if (function == known) each([=](float u) { return evaluate(known, u); });
    return function == known;
  };
  if (function == Function::kNone || attempt(Function::kRelu) || attempt(Function::kHardSwish)) {
    return;
  }
  if constexpr (sizeof(T) == 2) {
    if (TanhGate::computes(function)) return each(TanhGate::of(function));
  } else {
    if (attempt(Function::kGelu) || attempt(Function::kSilu)) return;
    if (attempt(Function::kGeluTanh) || attempt(Function::kQuickGelu)) return;
  }
  if (attempt(Function::kRelu6) || attempt(Function::kHardSigmoid)) return;
  if (!attempt(Function::kSigmoid)) attempt(Function::kRelu2);
}

}  // namespace ssmrt::cuda
