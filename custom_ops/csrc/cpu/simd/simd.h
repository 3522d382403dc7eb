// The vector type that every kernel is written in.
//
// Kernel sources are compiled once for each instruction set, and all with the same compiler flags.
// Only what stands between HWY_BEFORE_NAMESPACE and HWY_AFTER_NAMESPACE may use the wider set, and
// it has a namespace of its own. Whatever the builds share (the standard library, ops/) is thus
// baseline code, whichever copy the linker keeps. So include every header before that bracket.
#pragma once

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <type_traits>

#define SSMRT_UNROLL _Pragma("GCC unroll 32")
#define SSMRT_INLINE_LAMBDA __attribute__((always_inline)) HWY_ATTR

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Tag = hn::ScalableTag<float>;
using Vec = hn::Vec<Tag>;

inline constexpr Tag kTag;
inline constexpr int64_t kLanes = hn::MaxLanes(kTag);
inline constexpr int kRegisters = HWY_ARCH_X86 && kLanes < 16 ? 16 : 32;
inline constexpr int64_t kLineBytes = 64;
inline constexpr int64_t kLineFloats = kLineBytes / sizeof(float);

constexpr int64_t ceil_div(int64_t n, int64_t step) { return (n + step - 1) / step; }
constexpr int64_t round_up(int64_t n, int64_t step) { return ceil_div(n, step) * step; }

// `n` floats as whole vectors.
constexpr int64_t padded(int64_t n) { return round_up(n, kLanes); }

// The distance between scratch rows of `n` floats. An odd number of cache lines spreads a column
// over every cache set.
constexpr int64_t pitch_for(int64_t n) { return (ceil_div(n, kLineFloats) | 1) * kLineFloats; }

HWY_INLINE Vec zeros() { return hn::Zero(kTag); }
HWY_INLINE Vec splat(float value) { return hn::Set(kTag, value); }
HWY_INLINE Vec load(const float* from) { return hn::LoadU(kTag, from); }
HWY_INLINE void store(Vec value, float* to) { hn::StoreU(value, kTag, to); }
HWY_INLINE float sum_lanes(Vec value) { return hn::ReduceSum(kTag, value); }

// Loads the first `count` lanes, at most a vector, and zeroes the others.
HWY_INLINE Vec load(const float* from, int64_t count) {
  return HWY_LIKELY(count >= kLanes) ? load(from)
                                     : hn::LoadN(kTag, from, static_cast<size_t>(count));
}

// Stores the first `count` lanes, at most a vector.
HWY_INLINE void store(Vec value, float* to, int64_t count) {
  if (HWY_LIKELY(count >= kLanes)) {
    store(value, to);
  } else {
    hn::StoreN(value, kTag, to, static_cast<size_t>(count));
  }
}

// Calls body(index, lanes) over `count` elements. For hot loops: the body is compiled once for
// whole vectors, free of tests on `lanes`, and once for the last few elements.
template <class Body>
HWY_INLINE void for_each_vector(int64_t count, const Body& body) {
  int64_t index = 0;
  for (; index + kLanes <= count; index += kLanes) body(index, kLanes);
  if (index < count) body(index, count - index);
}

// Several vectors that go through a long calculation together, for instruction-level parallelism.
// The processor's out-of-order window is too short to overlap such calculations by itself.
template <int kCount>
struct Bundle {
  Vec vectors[kCount];

  HWY_INLINE const Vec& operator[](int i) const { return vectors[i]; }
};

inline constexpr int kBundle = 4;  // vectors; more would not fit in sixteen registers

// The bundle of vector(0) to vector(kCount - 1).
template <int kCount, class Function>
HWY_INLINE Bundle<kCount> bundle(const Function& vector) {
  Bundle<kCount> result;
  SSMRT_UNROLL
  for (int i = 0; i < kCount; ++i) result.vectors[i] = vector(i);
  return result;
}

// The bundle of kCount vectors, of which `expression` is number i.
#define SSMRT_EACH(expression) \
  bundle<kCount>([&]([[maybe_unused]] int i) SSMRT_INLINE_LAMBDA { return expression; })

// `count` floats, of which only those in the last vector may be missing.
template <int kCount>
HWY_INLINE Bundle<kCount> load(const float* from, int64_t count = kCount * kLanes) {
  return SSMRT_EACH(load(from + i * kLanes, i + 1 < kCount ? kLanes : count - i * kLanes));
}

template <int kCount>
HWY_INLINE void store(const Bundle<kCount>& values, float* to, int64_t count = kCount * kLanes) {
  SSMRT_UNROLL
  for (int i = 0; i < kCount; ++i) {
    store(values[i], to + i * kLanes, i + 1 < kCount ? kLanes : count - i * kLanes);
  }
}

// Calls body(vectors, index, count) for bundles of kBundle whole vectors, and then for single
// vectors, over `total` elements. `vectors` is a constant; `count` is the bundle's elements.
template <class Body>
HWY_INLINE void for_each_bundle(int64_t total, const Body& body) {
  int64_t index = 0;
  for (; index + kBundle * kLanes <= total; index += kBundle * kLanes) {
    body(std::integral_constant<int, kBundle>(), index, kBundle * kLanes);
  }
  for (; index < total; index += kLanes) {
    body(std::integral_constant<int, 1>(), index, std::min(kLanes, total - index));
  }
}

// Prefetches the cache line at `address`, which need not be valid.
HWY_INLINE void prefetch_line(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
  asm volatile("");  // or GCC takes a function that only prefetches for dead code
}

// Prefetches into L1 ahead of a stream that has reached `at`. The hardware prefetcher stops at the
// end of each page, so without this, 4-bit decode on Zen 5 runs at little over half the speed.
HWY_INLINE void prefetch_stream(const void* at) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(at) + 2048));
  asm volatile("");
}

// Adds up the 128-bit blocks of a vector.
template <class D>
HWY_INLINE auto sum_blocks(D tag, hn::Vec<D> value) {
  if constexpr (hn::MaxLanes(D()) == 4) {
    return value;
  } else {
    const hn::Half<decltype(tag)> half;
    return sum_blocks(half, hn::Add(hn::LowerHalf(half, value), hn::UpperHalf(half, value)));
  }
}

// to[i] = the sum of the lanes of v[i], for i < count <= 4.
HWY_INLINE void store_lane_sums(const Vec (&v)[4], float* to, int64_t count) {
  const auto pair_up = [](Vec a, Vec b) SSMRT_INLINE_LAMBDA {
    return hn::Add(hn::InterleaveLower(kTag, a, b), hn::InterleaveUpper(kTag, a, b));
  };
  const Vec blocks = pair_up(pair_up(v[0], v[2]), pair_up(v[1], v[3]));
  hn::StoreN(sum_blocks(kTag, blocks), hn::FixedTag<float, 4>(), to, static_cast<size_t>(count));
}

// Uninitialised scratch floats, aligned to a cache line and rounded up to whole vectors.
class Buffer {
 public:
  // It is aligned by hand, because the aligned operator new bypasses malloc's fast bins, which
  // slows decoding.
  explicit Buffer(int64_t size) {
    if (size == 0) return;
    const size_t bytes = static_cast<size_t>(padded(size)) * sizeof(float);
    size_t room = bytes + kLineBytes - alignof(std::max_align_t);
    void* start = memory_ = ::operator new(room);
    data_ = static_cast<float*>(std::align(kLineBytes, bytes, start, room));
  }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { ::operator delete(memory_); }

  float* data() const { return data_; }
  float& operator[](int64_t index) const { return data_[index]; }

 private:
  void* memory_ = nullptr;
  float* data_ = nullptr;
};

// A scratch matrix whose rows may be read and written as whole vectors.
class Tile {
 public:
  Tile(int64_t rows, int64_t columns) : pitch_(pitch_for(columns)), buffer_(rows * pitch_) {}

  int64_t pitch() const { return pitch_; }
  float* operator[](int64_t row) const { return buffer_.data() + row * pitch_; }

 private:
  int64_t pitch_;
  Buffer buffer_;
};

struct Matrix {
  const float* data;
  int64_t pitch;
};

// Sets `count` floats, rounded up to whole vectors.
HWY_INLINE void fill(float* to, int64_t count, float value) {
  for (int64_t i = 0; i < count; i += kLanes) store(splat(value), to + i);
}

// to = from * factor over `count` floats, rounded up to whole vectors.
HWY_INLINE void scale(const float* from, int64_t count, float factor, float* to) {
  for (int64_t i = 0; i < count; i += kLanes) store(hn::Mul(load(from + i), splat(factor)), to + i);
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
