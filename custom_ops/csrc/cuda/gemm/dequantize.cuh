// Converts quantised integers to 16-bit floats, exactly and two at a time.
#pragma once

#include "cuda/arch/convert.cuh"

namespace ssmrt::cuda {

// They become fp16 if T is, and otherwise bf16.
template <class T>
class Integers {
 public:
  using Pair = std::conditional_t<kIsHalf<T>, __half2, __nv_bfloat162>;

  // From the lowest four bits, or eight, of each half of the word.
  static __device__ __forceinline__ uint32_t of_nibbles(uint32_t word) {
    return subtract(in_unit_place(word, 0x000f000fu), kUnitPlace | 0x00080008u);
  }
  static __device__ __forceinline__ uint32_t of_bytes(uint32_t word) {
    return subtract(in_unit_place(word, 0x007f007fu), in_unit_place(word, 0x00800080u));
  }

 private:
  // A pair of the number whose last mantissa bit is worth 1: 1024 in fp16, 128 in bf16. An integer
  // that is ORed into the low bits is thus added to it. In both types bit 7 is then worth 128, so
  // subtracting that bit reads two's complement.
  static constexpr uint32_t kUnitPlace = kIsHalf<T> ? 0x64006400u : 0x43004300u;

  // (word & mask) | kUnitPlace, for which the compiler would spend an instruction on each constant.
  static __device__ __forceinline__ uint32_t in_unit_place(uint32_t word, uint32_t mask) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(kUnitPlace));
    return word;
  }

  static __device__ __forceinline__ uint32_t subtract(uint32_t a, uint32_t b) {
    const Pair result = __hsub2(reinterpret_cast<const Pair&>(a), reinterpret_cast<const Pair&>(b));
    return reinterpret_cast<const uint32_t&>(result);
  }
};

// Multiplies pairs by an fp16 scale. bf16 has fewer bits, so there it is the sum of two parts.
template <class T>
class Scale {
 public:
  __device__ __forceinline__ explicit Scale(__half scale) {
    if constexpr (kIsHalf<T>) {
      high_ = __half2half2(scale);
    } else {
      high_ = __float2bfloat162_rn(to_float(scale));
      low_ = __float2bfloat162_rn(to_float(scale) - __high2float(high_));
    }
  }

  __device__ __forceinline__ uint32_t apply(uint32_t integers) const {
    Pair pair = reinterpret_cast<const Pair&>(integers);
    pair = kIsHalf<T> ? __hmul2_rn(pair, high_) : __hfma2(pair, high_, __hmul2_rn(pair, low_));
    return reinterpret_cast<const uint32_t&>(pair);
  }

 private:
  using Pair = typename Integers<T>::Pair;
  Pair high_, low_ = {};
};

}  // namespace ssmrt::cuda
