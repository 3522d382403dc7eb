#include "cpu/simd/convert.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

// On processors without fp16 conversion, Highway's emulation handles neither infinity nor NaN. We
// need both: attention biases hold infinities, and an overflow must stay visible.
constexpr bool kEmulatedHalf = HWY_TARGET == HWY_SSE2 || HWY_TARGET == HWY_EMU128;

template <class T>
HWY_INLINE Vec widened(hn::Vec<hn::Rebind<uint16_t, Tag>> bits) {
  const Vec wide = hn::PromoteTo(kTag, hn::BitCast(hn::Rebind<T, Tag>(), bits));
  if constexpr (kEmulatedHalf && hwy::IsSame<T, hwy::float16_t>()) {
    const Vec special = hn::Or(wide, hn::Inf(kTag));
    return hn::IfThenElse(hn::Ge(hn::Abs(wide), splat(65536.0f)), special, wide);
  }
  return wide;
}

template <class T>
void widen_rows(const void* source, int64_t from_pitch, int64_t rows, int64_t count, float* target,
                int64_t to_pitch) {
  for (int64_t r = 0; r < rows; ++r) {
    const T* from = static_cast<const T*>(source) + r * from_pitch;
    float* to = target + r * to_pitch;
    for_each_vector(count, [&](int64_t i, int64_t lanes) SSMRT_INLINE_LAMBDA {
      if constexpr (hwy::IsSame<T, float>()) {
        store(load(from + i, lanes), to + i);
      } else {
        const hn::Rebind<uint16_t, Tag> bits;
        const auto* elements = reinterpret_cast<const uint16_t*>(from + i);
        store(widened<T>(lanes == kLanes ? hn::LoadU(bits, elements)
                                         : hn::LoadN(bits, elements, static_cast<size_t>(lanes))),
              to + i);
      }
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
  const auto convert = type == DType::kFloat32   ? narrow_rows<float>
                       : type == DType::kFloat16 ? narrow_rows<hwy::float16_t>
                                                 : narrow_rows<hwy::bfloat16_t>;
  convert(from, from_pitch, rows, count, to, to_pitch);
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
