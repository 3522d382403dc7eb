// Elementary functions on vectors, good to a few units in the last place.
//
// Highway's own reach 1 ulp over every argument at two to three times the cost, and the selective
// scan and softmax are bound by these. Coefficients are minimax fits on the stated ranges.
#pragma once

#include "cpu/simd.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

inline constexpr float kLog2E = 1.44269504f;
inline constexpr float kPi = 3.14159265f;

// c0 + c1 x + c2 x^2 + ...
template <class... Rest>
HWY_INLINE Vec polynomial(Vec x, float c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(c0);
  } else {
    return hn::MulAdd(polynomial(x, rest...), x, splat(c0));
  }
}

// Bounds that let NaN through, so that a fault upstream stays visible. The x86 instructions return
// their second operand when either is NaN.
HWY_INLINE Vec at_least(Vec x, float bound) {
  if constexpr (HWY_ARCH_X86) return hn::Max(splat(bound), x);
  return hn::IfThenElse(hn::Lt(x, splat(bound)), splat(bound), x);
}

HWY_INLINE Vec at_most(Vec x, float bound) {
  if constexpr (HWY_ARCH_X86) return hn::Min(splat(bound), x);
  return hn::IfThenElse(hn::Gt(x, splat(bound)), splat(bound), x);
}

// 2^f for |f| <= 1/2. Exactly 1 at 0, so that slow decays carry no bias.
HWY_INLINE Vec exp2_fraction(Vec f) {
  return polynomial(f, 1.0f, 0.693146978f, 0.240222421f, 0.0555073374f, 0.00967151281f,
                    0.00132647272f);
}

// 2^x; 0 where that is denormal, and infinite where it overflows.
HWY_INLINE Vec exp2(Vec x) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  const Vec fraction{_mm512_reduce_ps(x.raw, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC)};
  return Vec{_mm512_scalef_ps(exp2_fraction(fraction).raw, hn::Sub(x, fraction).raw)};
#else
  // Adding 1.5 * 2^23 rounds to an integer, which lands in the low bits with the exponent's bias.
  const Vec shifter = splat(12582912.0f + 127.0f);
  const Vec bounded = at_most(at_least(x, -127.0f), 128.0f);
  const Vec shifted = hn::Add(bounded, shifter);
  const Vec fraction = hn::Sub(bounded, hn::Sub(shifted, shifter));
  const auto power = hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<Tag>(), shifted));
  return hn::Mul(exp2_fraction(fraction), hn::BitCast(kTag, power));
#endif
}

// Whether exp2_of_product is cheaper than exp2, which AVX-512 has instructions for.
inline constexpr bool kExp2IsCostly = !(HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3);

// 2^(a b), where |a b| <= 125, so that nothing needs bounding.
HWY_INLINE Vec exp2_of_product(Vec a, Vec b) {
  const hn::RebindToUnsigned<Tag> bits;
  const Vec shifter = splat(12582912.0f);
  const Vec shifted = hn::MulAdd(a, b, shifter);
  const Vec power = exp2_fraction(hn::MulSub(a, b, hn::Sub(shifted, shifter)));
  return hn::BitCast(
      kTag, hn::Add(hn::BitCast(bits, power), hn::ShiftLeft<23>(hn::BitCast(bits, shifted))));
}

HWY_INLINE Vec exp(Vec x) { return exp2(hn::Mul(x, splat(kLog2E))); }

// 1 + e^-x, the reciprocal of the logistic function.
HWY_INLINE Vec inverse_sigmoid(Vec x) {
  return hn::Add(splat(1.0f), exp2(hn::Mul(x, splat(-kLog2E))));
}

HWY_INLINE Vec sigmoid(Vec x) { return hn::Div(splat(1.0f), inverse_sigmoid(x)); }
HWY_INLINE Vec silu(Vec x) { return hn::Div(x, inverse_sigmoid(x)); }

// max(x, 0) + log1p(e^-|x|), which keeps its relative accuracy for very negative x.
HWY_INLINE Vec softplus(Vec x) {
  const Vec e = exp2(hn::Mul(hn::Abs(x), splat(-kLog2E)));
  const Vec log1p_over_e =
      polynomial(e, 0.99999997f, -0.499994931f, 0.333190966f, -0.248429807f, 0.191060015f,
                 -0.136632351f, 0.0782258304f, -0.0295051657f, 0.00523267621f);
  return hn::MulAdd(e, log1p_over_e, at_least(x, 0.0f));
}

HWY_INLINE Vec tanh(Vec x) {
  const Vec square = hn::Mul(x, x);
  const Vec near_zero = hn::Mul(
      x, polynomial(square, 1.0f, -0.333331484f, 0.133259873f, -0.0530529503f, 0.0172569901f));
  const Vec elsewhere = hn::MulSub(splat(2.0f), sigmoid(hn::Add(x, x)), splat(1.0f));
  return hn::IfThenElse(hn::Lt(square, splat(0.25f)), near_zero, elsewhere);
}

// Angles are counted in half turns, so that reducing them is exact and pi's rounding never adds up.

// The same angle in [-1, 1].
HWY_INLINE Vec wrap_half_turns(Vec x) {
  return hn::NegMulAdd(hn::Round(hn::Mul(x, splat(0.5f))), splat(2.0f), x);
}

// For |x| < 2^22.
HWY_INLINE void sin_cos_half_turns(Vec x, Vec& sine, Vec& cosine) {
  const Vec shifter = splat(12582912.0f);
  const Vec shifted = hn::Add(x, shifter);
  const Vec odd = hn::BitCast(
      kTag, hn::ShiftLeft<31>(hn::BitCast(hn::RebindToUnsigned<Tag>(), shifted)));  // a sign bit
  const Vec r = hn::Mul(hn::Sub(x, hn::Sub(shifted, shifter)), splat(kPi));
  const Vec square = hn::Mul(r, r);
  sine = hn::Mul(hn::Xor(r, odd), polynomial(square, 1.0f, -0.16666658f, 0.00833305106f,
                                             -0.000198090752f, 2.60522465e-06f));
  cosine = hn::Xor(odd, polynomial(square, 1.0f, -0.499999323f, 0.0416639894f, -0.00138559271f,
                                   2.31943849e-05f));
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
