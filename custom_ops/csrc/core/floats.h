// Conversion of single 16-bit floats on the host, for code outside the kernels.
#pragma once

#include <cmath>
#include <cstring>

#include "core/arguments.h"

namespace ssmrt {

// An fp16 or bf16 as fp32.
inline float upcast_bits(uint16_t bits, DType type) {
  if (type == DType::kBFloat16) {
    const uint32_t wide = uint32_t{bits} << 16;
    float value;
    std::memcpy(&value, &wide, sizeof value);
    return value;
  }
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float size = exponent == 31  ? (fraction ? NAN : INFINITY)
                     : exponent == 0 ? std::ldexp(static_cast<float>(fraction), -24)
                                     : std::ldexp(1024.0f + fraction, exponent - 25);
  return bits >> 15 ? -size : size;
}

// To the nearest, and from a tie to even.
inline uint16_t round_to_bf16(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return std::isnan(value) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

}  // namespace ssmrt
