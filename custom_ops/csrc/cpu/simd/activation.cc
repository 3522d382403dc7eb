#include "cpu/simd/activation.h"

#include "cpu/simd/math.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

// x times the normal CDF.
template <int kCount>
HWY_INLINE Bundle<kCount> gelu(const Bundle<kCount>& x) {
  const auto tail = normal_tail(x);
  return SSMRT_EACH(
      hn::Mul(x[i], hn::IfThenElse(hn::Lt(x[i], zeros()), tail[i], hn::Sub(splat(1.0f), tail[i]))));
}

template <Activation kActivation>
HWY_INLINE Vec piecewise(Vec x) {
  const Vec positive = at_least(x, 0.0f);
  if constexpr (kActivation == Activation::kRelu) return positive;
  if constexpr (kActivation == Activation::kRelu2) return hn::Mul(positive, positive);
  if constexpr (kActivation == Activation::kRelu6) return at_most(positive, 6.0f);
  const Vec ramp = hn::MulAdd(x, splat(1.0f / 6), splat(0.5f));
  return hn::Mul(x, at_most(at_least(ramp, 0.0f), 1.0f));
}

template <Activation kActivation>
void activate_rows(float* values, int64_t pitch, int64_t rows, int64_t count) {
  for (int64_t r = 0; r < rows; ++r) {
    float* row = values + r * pitch;
    for_each_bundle(count, [&](auto vectors, int64_t c, int64_t lanes) SSMRT_INLINE_LAMBDA {
      constexpr int kCount = vectors;
      const auto x = load<kCount>(row + c, lanes);
      if constexpr (kActivation == Activation::kSilu) {
        store(silu(x), row + c, lanes);
      } else if constexpr (kActivation == Activation::kGelu) {
        store(gelu(x), row + c, lanes);
      } else {
        store(SSMRT_EACH(piecewise<kActivation>(x[i])), row + c, lanes);
      }
    });
  }
}

}  // namespace

void activate(Activation activation, float* values, int64_t pitch, int64_t rows, int64_t count) {
  if (pitch == count) {
    count *= rows;
    rows = 1;
  }
  switch (activation) {
    case Activation::kNone:
      return;
    case Activation::kRelu:
      return activate_rows<Activation::kRelu>(values, pitch, rows, count);
    case Activation::kRelu2:
      return activate_rows<Activation::kRelu2>(values, pitch, rows, count);
    case Activation::kRelu6:
      return activate_rows<Activation::kRelu6>(values, pitch, rows, count);
    case Activation::kSilu:
      return activate_rows<Activation::kSilu>(values, pitch, rows, count);
    case Activation::kGelu:
      return activate_rows<Activation::kGelu>(values, pitch, rows, count);
    case Activation::kHardSwish:
      return activate_rows<Activation::kHardSwish>(values, pitch, rows, count);
  }
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
