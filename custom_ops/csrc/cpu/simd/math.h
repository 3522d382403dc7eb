// Elementary functions on vectors, good to a few units in the last place.
//
// Highway's own are accurate to 1 ulp everywhere, but take two to three times as long, and these
// functions bound the selective scan and softmax. Coefficients are minimax fits on the stated
// ranges.
#pragma once

#include "cpu/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

inline constexpr float kLog2E = 1.44269504f;
inline constexpr float kPi = 3.14159265f;

// c0 + c1 x + c2 x^2 + ...
template <int kCount, class... Rest>
HWY_INLINE Bundle<kCount> polynomial(const Bundle<kCount>& x, float c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return SSMRT_EACH(splat(c0));
  } else {
    const auto higher = polynomial(x, rest...);
    return SSMRT_EACH(hn::MulAdd(higher[i], x[i], splat(c0)));
  }
}

template <class... Coefficients>
HWY_INLINE Vec polynomial(Vec x, Coefficients... coefficients) {
  return polynomial(Bundle<1>{x}, coefficients...)[0];
}

// Clamps that propagate NaN, so that an earlier fault stays visible. The x86 instructions return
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
template <int kCount>
HWY_INLINE Bundle<kCount> exp2_fraction(const Bundle<kCount>& f) {
  return polynomial(f, 1.0f, 0.693146978f, 0.240222421f, 0.0555073374f, 0.00967151281f,
                    0.00132647272f);
}

// 2^x; 0 where that is denormal, and infinite where it overflows.
template <int kCount>
HWY_INLINE Bundle<kCount> exp2(const Bundle<kCount>& x) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  const auto fraction =
      SSMRT_EACH(Vec{_mm512_reduce_ps(x[i].raw, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC)});
  const auto power = exp2_fraction(fraction);
  return SSMRT_EACH(Vec{_mm512_scalef_ps(power[i].raw, hn::Sub(x[i], fraction[i]).raw)});
#else
  // Adding 1.5 * 2^23 rounds to an integer, which lands in the low bits with the exponent's bias.
  const Vec shifter = splat(12582912.0f + 127.0f);
  const auto bounded = SSMRT_EACH(at_most(at_least(x[i], -127.0f), 128.0f));
  const auto shifted = SSMRT_EACH(hn::Add(bounded[i], shifter));
  const auto power = exp2_fraction(SSMRT_EACH(hn::Sub(bounded[i], hn::Sub(shifted[i], shifter))));
  const hn::RebindToUnsigned<Tag> bits;
  return SSMRT_EACH(
      hn::Mul(power[i], hn::BitCast(kTag, hn::ShiftLeft<23>(hn::BitCast(bits, shifted[i])))));
#endif
}

// Whether exp2_of_product is cheaper than exp2, which AVX-512 has instructions for.
inline constexpr bool kExp2IsCostly = !(HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3);

// 2^(a b), where |a b| <= 125, so that nothing needs bounding.
template <int kCount>
HWY_INLINE Bundle<kCount> exp2_of_product(const Bundle<kCount>& a, const Bundle<kCount>& b) {
  // AVX2 looks up one of four floats cheaply, so there the product is rounded to quarters.
  constexpr int kFractionBits = HWY_TARGET == HWY_AVX2 ? 2 : 0;
  const hn::RebindToUnsigned<Tag> bits;
  const Vec shifter = splat(12582912.0f / (1 << kFractionBits));
  const auto shifted = SSMRT_EACH(hn::MulAdd(a[i], b[i], shifter));
  const auto rest = SSMRT_EACH(hn::MulSub(a[i], b[i], hn::Sub(shifted[i], shifter)));
  const auto times_power = [&](Vec value, int i) SSMRT_INLINE_LAMBDA {
    const auto exponent = hn::ShiftLeft<23 - kFractionBits>(hn::BitCast(bits, shifted[i]));
    return hn::BitCast(kTag, hn::Add(hn::BitCast(bits, value), exponent));
  };
#if HWY_TARGET == HWY_AVX2
  // The bits of 2^(j / 4), less the j that times_power adds to them.
  const Vec quarters =
      hn::BitCast(kTag, hn::Dup128VecFromValues(bits, 0x3F800000, 0x3F9837F0 - (1 << 21),
                                                0x3FB504F3 - (2 << 21), 0x3FD744FD - (3 << 21)));
  const auto coarse = SSMRT_EACH(
      times_power(Vec{_mm256_permutevar_ps(quarters.raw, hn::BitCast(bits, shifted[i]).raw)}, i));
  const auto fine = polynomial(rest, 1.0f, 0.69314772f, 0.24035098f, 0.05547259f);
  return SSMRT_EACH(hn::Mul(fine[i], coarse[i]));
#else
  const auto fine = exp2_fraction(rest);
  return SSMRT_EACH(times_power(fine[i], i));
#endif
}

template <int kCount>
HWY_INLINE Bundle<kCount> exp(const Bundle<kCount>& x) {
  return exp2(SSMRT_EACH(hn::Mul(x[i], splat(kLog2E))));
}

// 1 + e^-x, the reciprocal of the logistic function.
template <int kCount>
HWY_INLINE Bundle<kCount> inverse_sigmoid(const Bundle<kCount>& x) {
  const auto e = exp2(SSMRT_EACH(hn::Mul(x[i], splat(-kLog2E))));
  return SSMRT_EACH(hn::Add(splat(1.0f), e[i]));
}

template <int kCount>
HWY_INLINE Bundle<kCount> silu(const Bundle<kCount>& x) {
  const auto divisor = inverse_sigmoid(x);
  return SSMRT_EACH(hn::Div(x[i], divisor[i]));
}

// x times the SiLU of the `count` floats at `gate`.
template <int kCount>
HWY_INLINE Bundle<kCount> gated(const Bundle<kCount>& x, const float* gate, int64_t count) {
  const auto factor = silu(load<kCount>(gate, count));
  return SSMRT_EACH(hn::Mul(x[i], factor[i]));
}

// max(x, 0) + log1p(e^-|x|), which keeps its relative accuracy for very negative x.
template <int kCount>
HWY_INLINE Bundle<kCount> softplus(const Bundle<kCount>& x) {
  const auto e = exp2(SSMRT_EACH(hn::Mul(hn::Abs(x[i]), splat(-kLog2E))));
  const auto log1p_over_e =
      polynomial(e, 0.99999997f, -0.499994931f, 0.333190966f, -0.248429807f, 0.191060015f,
                 -0.136632351f, 0.0782258304f, -0.0295051657f, 0.00523267621f);
  return SSMRT_EACH(hn::MulAdd(e[i], log1p_over_e[i], at_least(x[i], 0.0f)));
}

// The normal CDF at -|x|, as 2 to the power of a polynomial.
template <int kCount>
HWY_INLINE Bundle<kCount> normal_tail(const Bundle<kCount>& x) {
  return exp2(polynomial(SSMRT_EACH(at_most(hn::Abs(x[i]), 8.0f)), -1.0f, -1.15111085f,
                         -0.459144397f, -0.0527266892f, 0.00743740348f, -0.000444740344f,
                         -5.40591306e-05f, 1.15091666e-05f, -5.83381516e-07f));
}

HWY_INLINE Vec exp2(Vec x) { return exp2(Bundle<1>{x})[0]; }
HWY_INLINE Vec exp(Vec x) { return exp(Bundle<1>{x})[0]; }
HWY_INLINE Vec sigmoid(Vec x) { return hn::Div(splat(1.0f), inverse_sigmoid(Bundle<1>{x})[0]); }
HWY_INLINE Vec silu(Vec x) { return silu(Bundle<1>{x})[0]; }
HWY_INLINE Vec softplus(Vec x) { return softplus(Bundle<1>{x})[0]; }

HWY_INLINE Vec hard_sigmoid(Vec x) {
  return at_most(at_least(polynomial(x, 0.5f, 1.0f / 6), 0), 1);
}

HWY_INLINE Vec tanh(Vec x) {
  const Vec square = hn::Mul(x, x);
  const Vec near_zero = hn::Mul(
      x, polynomial(square, 1.0f, -0.333331484f, 0.133259873f, -0.0530529503f, 0.0172569901f));
  const Vec elsewhere = hn::MulSub(splat(2.0f), sigmoid(hn::Add(x, x)), splat(1.0f));
  return hn::IfThenElse(hn::Lt(square, splat(0.25f)), near_zero, elsewhere);
}

// Angles are in half turns (units of pi), so that range reduction is exact and pi's rounding error
// never accumulates.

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
