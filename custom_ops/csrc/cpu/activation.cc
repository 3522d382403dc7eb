#include "cpu/activation.h"

#include "cpu/elementary.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

// x times the normal distribution function, whose tail is 2 to a polynomial in |x|.
HWY_INLINE Vec gelu(Vec x) {
  const Vec tail = exp2(polynomial(at_most(hn::Abs(x), 8.0f), -1.0f, -1.15111085f, -0.459144397f,
                                   -0.0527266892f, 0.00743740348f, -0.000444740344f,
                                   -5.40591306e-05f, 1.15091666e-05f, -5.83381516e-07f));
  return hn::Mul(x, hn::IfThenElse(hn::Lt(x, zeros()), tail, hn::Sub(splat(1.0f), tail)));
}

template <Activation kActivation>
HWY_INLINE Vec activated(Vec x) {
  const Vec positive = at_least(x, 0.0f);
  if constexpr (kActivation == Activation::kRelu) return positive;
  if constexpr (kActivation == Activation::kRelu2) return hn::Mul(positive, positive);
  if constexpr (kActivation == Activation::kRelu6) return at_most(positive, 6.0f);
  if constexpr (kActivation == Activation::kSilu) return silu(x);
  if constexpr (kActivation == Activation::kGelu) return gelu(x);
  const Vec ramp = hn::MulAdd(x, splat(1.0f / 6), splat(0.5f));
  return hn::Mul(x, at_most(at_least(ramp, 0.0f), 1.0f));
}

template <Activation kActivation>
void activate_rows(float* values, int64_t pitch, int64_t rows, int64_t count) {
  for (int64_t r = 0; r < rows; ++r) {
    float* row = values + r * pitch;
    for (int64_t i = 0; i < count; i += kLanes) {
      store(activated<kActivation>(load(row + i, count - i)), row + i, count - i);
    }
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
