#include "cpu/simd/activation.h"

#include <cmath>
#include <utility>

#include "cpu/simd/math.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
// AVX-512 looks up one of 32 floats in an instruction, so there the normal CDF's tail is a cubic on
// each of 32 intervals. That is good to 3e-7, in half the instructions of normal_tail.
class GeluTail {
 public:
  static constexpr float kPerUnit = 5.75f, kLimit = 31 / kPerUnit;  // from which the tail is 0

  GeluTail() {
    static const Cubics cubics;
    SSMRT_UNROLL
    for (int i = 0; i < 8; ++i) table_[i] = load(&cubics.coefficients[i / 2][i % 2 * kLanes]);
  }

  template <int kCount>
  HWY_INLINE Bundle<kCount> operator()(const Bundle<kCount>& size) const {
    // Adding 2^23 rounds to an integer, which lands in the low bits.
    const auto interval = SSMRT_EACH(hn::MulAdd(size[i], splat(kPerUnit), splat(8388608.0f)));
    const auto coefficient = [&](int power, int i) SSMRT_INLINE_LAMBDA {
      return Vec{_mm512_permutex2var_ps(table_[2 * power].raw, _mm512_castps_si512(interval[i].raw),
                                        table_[2 * power + 1].raw)};
    };
    auto sum = SSMRT_EACH(coefficient(3, i));
    SSMRT_UNROLL
    for (int power = 2; power >= 0; --power) {
      sum = SSMRT_EACH(hn::MulAdd(sum[i], size[i], coefficient(power, i)));
    }
    return sum;
  }

 private:
  struct Cubics {
    // Lagrange interpolation at each interval's Chebyshev nodes.
    Cubics() {
      constexpr double kNodes[] = {-0.46194, -0.19134, 0.19134, 0.46194};
      for (int interval = 0; interval < 31; ++interval) {
        double x[4], sum[4] = {};
        for (int i = 0; i < 4; ++i) x[i] = (interval + kNodes[i]) / kPerUnit;
        for (int i = 0; i < 4; ++i) {
          const double a = x[(i + 1) % 4], b = x[(i + 2) % 4], c = x[(i + 3) % 4];
          const double basis[] = {-a * b * c, a * b + b * c + a * c, -a - b - c, 1};
          const double weight =
              std::erfc(x[i] / std::sqrt(2.0)) / 2 / ((x[i] - a) * (x[i] - b) * (x[i] - c));
          for (int power = 0; power < 4; ++power) sum[power] += weight * basis[power];
        }
        for (int power = 0; power < 4; ++power) {
          coefficients[power][interval] = static_cast<float>(sum[power]);
        }
      }
    }

    alignas(kLineBytes) float coefficients[4][32] = {};
  };

  Vec table_[8];
};
#else
struct GeluTail {
  static constexpr float kLimit = 8;

  template <int kCount>
  HWY_INLINE Bundle<kCount> operator()(const Bundle<kCount>& size) const {
    return normal_tail(size);
  }
};
#endif

template <int kCount>
HWY_INLINE Bundle<kCount> over_inverse_sigmoid(const Bundle<kCount>& x, const Bundle<kCount>& of) {
  const auto divisor = inverse_sigmoid(of);
  return SSMRT_EACH(hn::Div(x[i], divisor[i]));
}

template <Function kFunction>
struct Activator {
  template <int kCount>
  HWY_INLINE Bundle<kCount> operator()(const Bundle<kCount>& x) const {
    if constexpr (kFunction == Function::kSigmoid) {
      return over_inverse_sigmoid(SSMRT_EACH(splat(1.0f)), x);
    } else if constexpr (kFunction == Function::kSilu) {
      return silu(x);
    } else if constexpr (kFunction == Function::kGeluTanh) {
      const auto factor = polynomial(SSMRT_EACH(hn::Mul(x[i], x[i])), 1.59576912f, 0.0713548163f);
      return over_inverse_sigmoid(x, SSMRT_EACH(hn::Mul(x[i], factor[i])));
    } else if constexpr (kFunction == Function::kQuickGelu) {
      return over_inverse_sigmoid(x, SSMRT_EACH(hn::Mul(x[i], splat(1.702f))));
    } else {
      return SSMRT_EACH(piecewise(x[i]));
    }
  }

  static HWY_INLINE Vec piecewise(Vec x) {
    const Vec positive = at_least(x, 0.0f);
    if constexpr (kFunction == Function::kRelu) return positive;
    if constexpr (kFunction == Function::kRelu2) return hn::Mul(positive, positive);
    if constexpr (kFunction == Function::kRelu6) return at_most(positive, 6.0f);
    if constexpr (kFunction == Function::kHardSigmoid) return hard_sigmoid(x);
    if constexpr (kFunction == Function::kHardSwish) return hn::Mul(x, hard_sigmoid(x));
    return x;
  }
};

// x times the normal CDF.
template <>
struct Activator<Function::kGelu> {
  template <int kCount>
  HWY_INLINE Bundle<kCount> operator()(const Bundle<kCount>& x) const {
    const auto size = SSMRT_EACH(at_most(hn::Abs(x[i]), GeluTail::kLimit));
    const auto tails = tail(size);
    return SSMRT_EACH(hn::NegMulAdd(size[i], tails[i], at_least(x[i], 0.0f)));
  }

  GeluTail tail;
};

struct ActivatedRows {
  Matrix x, addend;
  int64_t rows, count;
  float* y;
  int64_t y_pitch;
};

template <Function kFunction>
HWY_NOINLINE void activate_rows(const ActivatedRows& given) {
  const Activator<kFunction> function{};
  auto [x, addend, rows, count, y, y_pitch] = given;
  for (; rows > 0; --rows, x.data += x.pitch, addend.data += addend.pitch, y += y_pitch) {
    const float *from = x.data, *other = addend.data;
    float* to = y;
    for_each_bundle(count, [&](auto vectors, int64_t c, int64_t lanes) SSMRT_INLINE_LAMBDA {
      constexpr int kCount = vectors;
      auto result = function(load<kCount>(from + c, lanes));
      if (other) {
        const auto others = load<kCount>(other + c, lanes);
        result = SSMRT_EACH(hn::Add(result[i], others[i]));
      }
      store(result, to + c, lanes);
    });
  }
}

}  // namespace

void activate(Function function, Matrix x, Matrix addend, int64_t rows, int64_t count, float* y,
              int64_t y_pitch) {
  if (function == Function::kNone && !addend.data && x.data == y) return;
  if (x.pitch == count && y_pitch == count && (!addend.data || addend.pitch == count)) {
    count *= std::exchange(rows, 1);
  }
  const ActivatedRows all{x, addend, rows, count, y, y_pitch};
  switch (function) {
#define SSMRT_CASE(name) \
  case Function::name:   \
    return activate_rows<Function::name>(all)
    SSMRT_CASE(kNone);
    SSMRT_CASE(kSigmoid);
    SSMRT_CASE(kSilu);
    SSMRT_CASE(kRelu);
    SSMRT_CASE(kRelu2);
    SSMRT_CASE(kGelu);
    SSMRT_CASE(kGeluTanh);
    SSMRT_CASE(kRelu6);
    SSMRT_CASE(kHardSigmoid);
    SSMRT_CASE(kHardSwish);
    SSMRT_CASE(kQuickGelu);
#undef SSMRT_CASE
  }
}

void activate(Activation activation, float* values, int64_t pitch, int64_t rows, int64_t count) {
  // In the order of Activation.
  constexpr Function kFunctions[] = {Function::kNone,     Function::kRelu, Function::kRelu2,
                                     Function::kRelu6,    Function::kSilu, Function::kGelu,
                                     Function::kHardSwish};
  activate(kFunctions[static_cast<int>(activation)], {values, pitch}, {}, rows, count, values,
           pitch);
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
