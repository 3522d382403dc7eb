#include "cpu/rows.h"

#include <cstring>

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

// Highway's emulation of fp16, for processors that cannot convert it, knows no infinity or NaN.
// Masks hold the first, and an overflow must show as one of them.
constexpr bool kEmulatedHalf = HWY_TARGET == HWY_SSE2 || HWY_TARGET == HWY_EMU128;

template <class T>
HWY_INLINE Vec load_wide(const T* from) {
  const auto narrow = hn::LoadU(hn::Rebind<T, Tag>(), from);
  const Vec wide = hn::PromoteTo(kTag, narrow);
  if constexpr (kEmulatedHalf && hwy::IsSame<T, hwy::float16_t>()) {
    const Vec special = hn::Or(wide, hn::Inf(kTag));
    return hn::IfThenElse(hn::Ge(hn::Abs(wide), splat(65536.0f)), special, wide);
  }
  return wide;
}

template <class T>
HWY_INLINE void store_narrow(Vec value, T* to) {
  const hn::Rebind<T, Tag> tag;
  hn::StoreU(hn::DemoteTo(tag, value), tag, to);
}

template <class T>
void widen_from(const T* from, int64_t count, float* to) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(load_wide(from + i), to + i);
  if (i == count) return;
  T last[kLanes] = {};
  std::memcpy(last, from + i, static_cast<size_t>(count - i) * sizeof(T));
  store(load_wide(last), to + i);
}

template <class T>
void narrow_to(const float* from, int64_t count, T* to) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store_narrow(load(from + i), to + i);
  if (i == count) return;
  T last[kLanes];
  store_narrow(load(from + i, count - i), last);
  std::memcpy(to + i, last, static_cast<size_t>(count - i) * sizeof(T));
}

}  // namespace

void widen(DType type, const void* from, int64_t count, float* to) {
  if (type == DType::kFloat16)
    return widen_from(static_cast<const hwy::float16_t*>(from), count, to);
  if (type == DType::kBFloat16)
    return widen_from(static_cast<const hwy::bfloat16_t*>(from), count, to);
  const float* floats = static_cast<const float*>(from);
  for (int64_t i = 0; i < count; i += kLanes) store(load(floats + i, count - i), to + i);
}

void narrow(const float* from, int64_t count, DType type, void* to) {
  if (type == DType::kFloat16) return narrow_to(from, count, static_cast<hwy::float16_t*>(to));
  if (type == DType::kBFloat16) return narrow_to(from, count, static_cast<hwy::bfloat16_t*>(to));
  float* floats = static_cast<float*>(to);
  for (int64_t i = 0; i < count; i += kLanes)
    store(load(from + i, count - i), floats + i, count - i);
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
