// The selective scan's arithmetic, at the accuracy that activations of type T call for. The
// special-function unit bounds the scan, so the 16-bit forms use it once each.
#pragma once

#include "cuda/arch/math.cuh"
#include "cuda/arch/mma_3xtf32.cuh"

namespace ssmrt::cuda::selective {

template <class T>
inline constexpr bool kIsFp32 = std::is_same_v<T, float>;

// The factor by which a state shrinks. fp32 keeps its distance from 1: see exp2_minus_one.
template <class T>
struct Decay {
  float value;

  static __device__ __forceinline__ Decay of(float log2) {
    return {kIsFp32<T> ? exp2_minus_one(log2) : approx_exp2(log2)};
  }
  __device__ __forceinline__ float factor() const { return kIsFp32<T> ? 1 + value : value; }
  __device__ __forceinline__ float step(float state, float added) const {
    return kIsFp32<T> ? fmaf(value, state, added) + state : fmaf(value, state, added);
  }
  __device__ __forceinline__ Decay then(Decay next) const {
    return {kIsFp32<T> ? next.step(value, next.value) : value * next.value};
  }
};

// For 16 bits, log(1 + e) / e is a minimax polynomial with a relative error of 6e-5.
template <class T>
__device__ __forceinline__ float softplus_for(float u) {
  if constexpr (kIsFp32<T>) return softplus(u);
  const float e = approx_exp2(-kLog2E * fabsf(u));
  const float ratio = fmaf(
      fmaf(fmaf(fmaf(0.04134769f, e, -0.15742879f), e, 0.30630265f), e, -0.49697844f), e, 0.99994334f);
  return fmaf(e, ratio, fmaxf(u, 0.0f));
}

template <class T>
__device__ __forceinline__ float silu_for(float u) {
  if constexpr (kIsFp32<T>) return silu(u);
  return fmaf(0.5f * u, approx_tanh(0.5f * u), 0.5f * u);
}

// d += a b, laid out as for mma_tf32. For 16 bits, the operands are cut to TF32's 11.
template <class T>
__device__ __forceinline__ void mma_for(float (&d)[4], const float (&a)[4], const float (&b)[2]) {
  const uint32_t left[] = {__float_as_uint(a[0]), __float_as_uint(a[1]), __float_as_uint(a[2]),
                           __float_as_uint(a[3])};
  const uint32_t right[] = {__float_as_uint(b[0]), __float_as_uint(b[1])};
  if constexpr (kIsFp32<T>) {
    mma_3xtf32(d, Tf32Split<4>(left), Tf32Split<2>(right));
  } else {
    mma_tf32(d, left, right[0], right[1]);
  }
}

// Makes that cut round to nearest. A NaN must not carry into the sign, so this multiplies.
template <class T>
__device__ __forceinline__ float before_mma(float u) {
  if constexpr (kIsFp32<T>) return u;
  return fmaf(__uint_as_float(__float_as_uint(u) & 0xff800000u), 0x1p-11f, u);
}

// Transposes an 8 x 8 matrix of which lane l holds row l / 4, columns 2 (l % 4) and the next.
template <class T>
__device__ __forceinline__ Vector<T, 2> transposed(const Vector<T, 2>& pair) {
  if constexpr (kIsFp32<T>) {
    const uint32_t low = movmatrix_trans(__byte_perm(pair.words[0], pair.words[1], 0x5410));
    const uint32_t high = movmatrix_trans(__byte_perm(pair.words[0], pair.words[1], 0x7632));
    return {{__byte_perm(low, high, 0x5410), __byte_perm(low, high, 0x7632)}};
  } else {
    return {{movmatrix_trans(pair.words[0])}};
  }
}

}  // namespace ssmrt::cuda::selective
