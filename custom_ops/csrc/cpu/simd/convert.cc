#include "cpu/simd/convert.h"

#include "cpu/level.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

template <class T>
void widen_rows(const void* source, int64_t from_pitch, int64_t rows, int64_t count, float* target,
                int64_t to_pitch) {
  for (int64_t r = 0; r < rows; ++r) {
    const T* from = static_cast<const T*>(source) + r * from_pitch;
    float* to = target + r * to_pitch;
    for_each_vector(count, [&](int64_t i, int64_t lanes) SSMRT_INLINE_LAMBDA {
      store(load_upcast(from + i, lanes), to + i);
    });
  }
}

template <class T>
void narrow_rows(const float* source, int64_t from_pitch, int64_t rows, int64_t count, void* target,
                 int64_t to_pitch) {
  for (int64_t r = 0; r < rows; ++r) {
    const float* from = source + r * from_pitch;
    T* to = static_cast<T*>(target) + r * to_pitch;
    for_each_vector(count, [&](int64_t i, int64_t lanes) SSMRT_INLINE_LAMBDA {
      if constexpr (hwy::IsSame<T, float>()) {
        store(load(from + i, lanes), to + i, lanes);
      } else {
        const hn::Rebind<uint16_t, Tag> bits;
        const auto value =
            hn::BitCast(bits, hn::DemoteTo(hn::Rebind<T, Tag>(), load(from + i, lanes)));
        auto* elements = reinterpret_cast<uint16_t*>(to + i);
        lanes == kLanes ? hn::StoreU(value, bits, elements)
                        : hn::StoreN(value, bits, elements, static_cast<size_t>(lanes));
      }
    });
  }
}

#if HWY_TARGET == HWY_AVX3
// One instruction of AVX-512's bf16 does the work of a dozen.
void narrow_rows_natively(const float* from, int64_t from_pitch, int64_t rows, int64_t count,
                          void* target, int64_t to_pitch) {
  const hn::Repartition<uint16_t, Tag> bits;
  auto* to = static_cast<uint16_t*>(target);
  for (int64_t r = 0; r < rows; ++r, from += from_pitch, to += to_pitch) {
    for (int64_t i = 0; i < count; i += 2 * kLanes) {
      const int64_t left = count - i;
      const Vec low = load(from + i, left);
      const Vec high = left > kLanes ? load(from + i + kLanes, left - kLanes) : zeros();
      hn::Vec<decltype(bits)> both;
      asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both.raw) : "v"(low.raw), "v"(high.raw));
      left >= 2 * kLanes ? hn::StoreU(both, bits, to + i) : hn::StoreN(both, bits, to + i, left);
    }
  }
}
#endif

}  // namespace

void upcast(DType type, const void* from, int64_t from_pitch, int64_t rows, int64_t count,
            float* to, int64_t to_pitch) {
  const auto convert = type == DType::kFloat32   ? widen_rows<float>
                       : type == DType::kFloat16 ? widen_rows<hwy::float16_t>
                                                 : widen_rows<hwy::bfloat16_t>;
  convert(from, from_pitch, rows, count, to, to_pitch);
}

void downcast(const float* from, int64_t from_pitch, int64_t rows, int64_t count, DType type,
              void* to, int64_t to_pitch) {
#if HWY_TARGET == HWY_AVX3
  if (type == DType::kBFloat16 && has_bf16_dot_product()) {
    return narrow_rows_natively(from, from_pitch, rows, count, to, to_pitch);
  }
#endif
  const auto convert = type == DType::kFloat32   ? narrow_rows<float>
                       : type == DType::kFloat16 ? narrow_rows<hwy::float16_t>
                                                 : narrow_rows<hwy::bfloat16_t>;
  convert(from, from_pitch, rows, count, to, to_pitch);
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
