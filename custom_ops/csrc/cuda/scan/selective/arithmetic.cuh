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

// 2^u without the special-function unit, for u < 128. Its distance from 1 is right to 2e-5.
__device__ __forceinline__ float polynomial_exp2(float u) {
  constexpr float kShifter = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  u = fmaxf(u, -125.0f);
  const float shifted = u + kShifter, f = u - (shifted - kShifter);
  const float power =
      fmaf(fmaf(fmaf(fmaf(0.00961809f, f, 0.05583730f), f, 0.24023252f), f, 0.69313686f), f, 1.0f);
  return __uint_as_float(__float_as_uint(power) + (__float_as_uint(shifted) << 23));
}

// For 16 bits, log(1 + e) / e is a minimax polynomial with a relative error of 6e-5.
template <class T>
__device__ __forceinline__ float softplus_for(float u) {
  if constexpr (kIsFp32<T>) return softplus(u);
  const float e = approx_exp2(-kLog2E * fabsf(u));
  const float ratio =
      fmaf(fmaf(fmaf(fmaf(0.04134769f, e, -0.15742879f), e, 0.30630265f), e, -0.49697844f), e,
           0.99994334f);
  return fmaf(e, ratio, fmaxf(u, 0.0f));
}

template <class T>
__device__ __forceinline__ float silu_for(float u) {
  if constexpr (kIsFp32<T>) return silu(u);
  return fmaf(0.5f * u, approx_tanh(0.5f * u), 0.5f * u);
}

// Tensor cores cut the last 13 bits off an fp32 operand. This makes up for that on average.
template <class T>
inline constexpr float kUncut = kIsFp32<T> ? 1 : 1 + 0x1p-11f / (2 * kLn2);

// As mma_tf32, with an `a` of 16 x 4 and a `b` of 4 x 8.
__device__ __forceinline__ void mma_tf32(float (&d)[4], const uint32_t (&a)[2],
                                         const uint32_t (&b)[1]) {
  asm("mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32"
      " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(b[0]));
}

__device__ __forceinline__ void mma_tf32(float (&d)[4], const uint32_t (&a)[4],
                                         const uint32_t (&b)[2]) {
  cuda::mma_tf32(d, a, b[0], b[1]);
}

// d += a b in TF32, or for fp32 in 3xTF32. The sums are short, so they may stay in the tensor
// cores, and `a` is its own head, as those cut it themselves.
template <class T, int kCount>
__device__ __forceinline__ void mma_for(float (&d)[4], const float (&a)[2 * kCount],
                                        const float (&b)[kCount]) {
  uint32_t left[2 * kCount], tail[2 * kCount], right[kCount];
#pragma unroll
  for (int i = 0; i < 2 * kCount; ++i) {
    left[i] = __float_as_uint(a[i]);
    tail[i] = __float_as_uint(a[i] - __uint_as_float(left[i] & 0xffffe000u));
    right[i / 2] = __float_as_uint(b[i / 2]);
  }
  if constexpr (kIsFp32<T>) {
    const Tf32Split<kCount> split(right);
    mma_tf32(d, tail, split.head);
    mma_tf32(d, left, split.tail);
    mma_tf32(d, left, split.head);
  } else {
    mma_tf32(d, left, right);
  }
}

// d += a b over 16 ranks of dt, laid out as for mma() with a pair of elements for each register.
template <class T>
__device__ __forceinline__ void project_ranks(float (&d)[4], const Vector<T, 2> (&a)[4],
                                              const Vector<T, 2> (&b)[2]) {
  if constexpr (kIsFp32<T>) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float upper[2], lower[2], right[2];
      a[2 * i].upcast(upper);
      a[2 * i + 1].upcast(lower);
      b[i].upcast(right);
      mma_for<T>(d, {upper[0], lower[0], upper[1], lower[1]}, right);
    }
  } else {
    mma<T>(d, {a[0].words[0], a[1].words[0], a[2].words[0], a[3].words[0]}, b[0].words[0],
           b[1].words[0]);
  }
}

}  // namespace ssmrt::cuda::selective
