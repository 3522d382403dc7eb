// Activations of any type, seen as fp32. Kernels compute in fp32 alone and convert only here.
#pragma once

#include "core/arguments.h"
#include "cpu/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

// Loads the first `count` elements, at most a vector, as fp32, and zeroes the other lanes.
template <class T>
HWY_INLINE Vec load_upcast(const T* from, int64_t count) {
  if constexpr (hwy::IsSame<T, float>()) {
    return load(from, count);
  } else {
    const hn::Rebind<uint16_t, Tag> tag;
    const auto* elements = reinterpret_cast<const uint16_t*>(from);
    const auto bits = HWY_LIKELY(count >= kLanes)
                          ? hn::LoadU(tag, elements)
                          : hn::LoadN(tag, elements, static_cast<size_t>(count));
    const Vec wide = hn::PromoteTo(kTag, hn::BitCast(hn::Rebind<T, Tag>(), bits));
    // On processors without fp16 conversion, Highway's emulation handles neither infinity nor NaN.
    // We need both: attention biases hold infinities, and an overflow must stay visible.
    constexpr bool kEmulatedHalf = HWY_TARGET == HWY_SSE2 || HWY_TARGET == HWY_EMU128;
    if constexpr (kEmulatedHalf && hwy::IsSame<T, hwy::float16_t>()) {
      const Vec special = hn::Or(wide, hn::Inf(kTag));
      return hn::IfThenElse(hn::Ge(hn::Abs(wide), splat(65536.0f)), special, wide);
    }
    return wide;
  }
}

// Converts `rows` rows of `count` elements into scratch, filling each last vector with zeros.
void upcast(DType type, const void* from, int64_t from_pitch, int64_t rows, int64_t count,
            float* to, int64_t to_pitch);
// Writes exactly `count` elements to each row, rounding to nearest even.
void downcast(const float* from, int64_t from_pitch, int64_t rows, int64_t count, DType type,
              void* to, int64_t to_pitch);

class Input {
 public:
  Input(DType type, Rows rows) : type_(type), rows_(rows) {}
  Input(DType type, const void* data, int64_t stride) : Input(type, Rows{data, stride}) {}

  explicit operator bool() const { return rows_.data != nullptr; }
  bool is_fp32() const { return type_ == DType::kFloat32; }
  int64_t stride() const { return rows_.stride; }
  const void* address(int64_t row, int64_t column) const {
    return static_cast<const char*>(rows_.data) + (row * rows_.stride + column) * size_of(type_);
  }

  // Copies part of a row into scratch, padded with zeros to whole vectors.
  void read(int64_t row, int64_t column, int64_t count, float* to) const {
    read(row, 1, column, count, to, 0);
  }
  void read(int64_t row, int64_t rows, int64_t column, int64_t count, float* to,
            int64_t pitch) const {
    upcast(type_, address(row, column), rows_.stride, rows, count, to, pitch);
  }
  void read(int64_t row, int64_t rows, int64_t column, int64_t count, const Tile& to) const {
    read(row, rows, column, count, to[0], to.pitch());
  }

  // Part of a row as fp32: a pointer into the input if that is fp32, or else a copy in `scratch`.
  const float* view(int64_t row, int64_t column, int64_t count, float* scratch) const {
    if (is_fp32()) return static_cast<const float*>(address(row, column));
    read(row, column, count, scratch);
    return scratch;
  }

  // Asks for part of a row that will be read soon.
  HWY_INLINE void prefetch(int64_t row, int64_t column, int64_t count) const {
    const auto first = reinterpret_cast<uintptr_t>(address(row, column));
    const uintptr_t end = first + count * size_of(type_);
    for (uintptr_t line = first & -kLineBytes; line < end; line += kLineBytes) prefetch_line(line);
  }

 private:
  DType type_;
  Rows rows_;
};

class Output {
 public:
  Output(DType type, void* data, int64_t stride) : type_(type), data_(data), stride_(stride) {}

  void write(int64_t row, int64_t column, int64_t count, const float* from) const {
    write(row, 1, column, count, from, 0);
  }
  void write(int64_t row, int64_t rows, int64_t column, int64_t count, const float* from,
             int64_t pitch) const {
    downcast(from, pitch, rows, count, type_, address(row, column), stride_);
  }

  // Where to compute part of a row: in the output itself if that is fp32, or else in `scratch`.
  // Store exactly `count` elements there, and then call `commit`.
  float* place(int64_t row, int64_t column, float* scratch) const {
    return type_ == DType::kFloat32 ? static_cast<float*>(address(row, column)) : scratch;
  }
  void commit(int64_t row, int64_t column, int64_t count, const float* place) const {
    if (type_ != DType::kFloat32) write(row, column, count, place);
  }

  HWY_INLINE void prefetch(int64_t row, int64_t column, int64_t count) const {
#if HWY_TARGET == HWY_AVX3
    // A line that another core has read last would be asked for twice: to read it, then to own it.
    const auto first = reinterpret_cast<uintptr_t>(address(row, column));
    const uintptr_t end = first + count * size_of(type_);
    for (uintptr_t line = first & -kLineBytes; line < end; line += kLineBytes) {
      asm volatile("prefetchw (%0)" ::"r"(line));
    }
#else
    Input(type_, data_, stride_).prefetch(row, column, count);
#endif
  }

 private:
  void* address(int64_t row, int64_t column) const {
    return static_cast<char*>(data_) + (row * stride_ + column) * size_of(type_);
  }

  DType type_;
  void* data_;
  int64_t stride_;
};

// `count` elements of an optional fp32 parameter, or `absent` in every lane.
HWY_INLINE Vec load_or(const float* parameter, int64_t index, int64_t count, float absent) {
  return parameter ? load(parameter + index, count) : splat(absent);
}

template <int kCount>
HWY_INLINE Bundle<kCount> load_or(const float* parameter, int64_t index, int64_t count,
                                  float absent) {
  return parameter ? load<kCount>(parameter + index, count) : SSMRT_EACH(splat(absent));
}

// An optional array from its element `index` on.
HWY_INLINE const float* advanced(const float* optional, int64_t index) {
  return optional ? optional + index : nullptr;
}

// Copies carried state that no token has changed. `from` is null for zeros, and may be `to`.
HWY_INLINE void carry_over(const float* from, int64_t count, float* to) {
  if (from == nullptr) {
    std::fill_n(to, count, 0.0f);
  } else if (from != to) {
    std::copy_n(from, count, to);
  }
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
