// Single activations in host memory, to and from fp32.
#pragma once

#include <cmath>
#include <cstring>

#include "ops/arguments.h"

namespace ssmrt::graph {

inline float float_of_bits(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline uint32_t bits_of_float(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

inline float from_bf16(uint16_t bits) { return float_of_bits(uint32_t{bits} << 16); }

// Makes no denormal fp32 on the way, as the thread may be flushing them.
inline float from_fp16(uint16_t bits) {
  const uint32_t size = bits & 0x7fff, bias = size >= 0x7c00 ? 224 : 112;
  const float value = size < 0x400 ? size * 0x1p-24f : float_of_bits((size << 13) + (bias << 23));
  return bits & 0x8000 ? -value : value;
}

// Both round to nearest even.
inline uint16_t to_bf16(float value) {
  const uint32_t bits = bits_of_float(value);
  return std::isnan(value) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline uint16_t to_fp16(float value) {
  const float size = std::fabs(value);
  const uint32_t sign = bits_of_float(value) >> 16 & 0x8000, bits = bits_of_float(size);
  if (std::isnan(value)) return 0x7e00;
  if (size >= 65520) return sign | 0x7c00;
  if (size < 0x1p-14f) return sign | static_cast<uint32_t>(std::nearbyint(size * 0x1p24f));
  return sign | (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
}

inline float read_float(DType type, const void* data, int64_t index) {
  if (type == DType::kFloat32) return static_cast<const float*>(data)[index];
  const uint16_t bits = static_cast<const uint16_t*>(data)[index];
  return type == DType::kFloat16 ? from_fp16(bits) : from_bf16(bits);
}

inline void write_float(DType type, void* data, int64_t index, float value) {
  if (type == DType::kFloat32) {
    static_cast<float*>(data)[index] = value;
  } else {
    static_cast<uint16_t*>(data)[index] = type == DType::kFloat16 ? to_fp16(value) : to_bf16(value);
  }
}

}  // namespace ssmrt::graph
