// Elementary functions on the special-function unit. Unless its comment says otherwise, each is
// within a few fp32 roundings of the true value, and finite wherever that is.
#pragma once

#include "cuda/arch/ptx_sm80.cuh"

namespace ssmrt::cuda {

inline constexpr float kLog2E = 1.4426950408889634f;
inline constexpr float kLn2 = 0.6931471805599453f;
inline constexpr float kPi = 3.14159265358979324f;

__device__ __forceinline__ float sigmoid(float u) {
  return approx_reciprocal(1.0f + approx_exp2(-kLog2E * u));
}

__device__ __forceinline__ float silu(float u) { return u * sigmoid(u); }

// 2^u - 1. A decay close to 1 loses its rate when rounded, and the same error at every step adds
// up; its distance from 1 does not.
__device__ __forceinline__ float exp2_minus_one(float u) {
  constexpr float kSquare = kLn2 * kLn2 / 2, kCube = kSquare * kLn2 / 3;
  return fabsf(u) < 1.0f / 32 ? u * fmaf(u, fmaf(u, kCube, kSquare), kLn2) : approx_exp2(u) - 1.0f;
}

// max(u, 0) + log(1 + e) with e = exp(-|u|). The logarithm is 2 atanh(s) with s = e / (2 + e), at
// most 1/3, whose series keeps its relative accuracy as e vanishes.
__device__ __forceinline__ float softplus(float u) {
  const float e = approx_exp2(-kLog2E * fabsf(u));
  const float s = e * approx_reciprocal(2.0f + e), square = s * s;
  float series = 2.0f / 13;
#pragma unroll
  for (int odd = 11; odd > 0; odd -= 2) series = fmaf(series, square, 2.0f / odd);
  return fmaf(s, series, fmaxf(u, 0.0f));
}

// An angle brought into [-pi, pi]. 2 pi is subtracted in two parts, so that its rounding does not
// drift into an angle that is wrapped again and again.
__device__ __forceinline__ float wrap_angle(float angle) {
  const float turns = rintf(angle * (0.5f / kPi));
  return fmaf(turns, 1.7484555e-7f, fmaf(turns, -2 * kPi, angle));
}

}  // namespace ssmrt::cuda
