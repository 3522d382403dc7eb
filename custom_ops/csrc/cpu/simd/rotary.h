// The rotation of element pairs, shared by rotary embeddings and Mamba-3.
#pragma once

#include "cpu/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

// Pair j is elements (2j, 2j + 1) if `interleaved`, else (j, j + distance).
struct Pairing {
  int64_t pairs;
  int64_t distance;
  bool interleaved;

  // Rotates one vector of pairs in place, starting at pair j.
  HWY_INLINE void rotate(float* u, int64_t j, Vec cosine, Vec sine) const {
    const int64_t count = pairs - j;
    if (!interleaved) {
      const Vec first = load(u + j, count), second = load(u + distance + j, count);
      store(hn::NegMulAdd(second, sine, hn::Mul(first, cosine)), u + j, count);
      store(hn::MulAdd(first, sine, hn::Mul(second, cosine)), u + distance + j, count);
      return;
    }
    turn_neighbours(u + 2 * j, 2 * count, hn::InterleaveWholeLower(kTag, cosine, cosine),
                    hn::InterleaveWholeLower(kTag, hn::Neg(sine), sine));
    if (2 * count <= kLanes) return;
    turn_neighbours(u + 2 * j + kLanes, 2 * count - kLanes,
                    hn::InterleaveWholeUpper(kTag, cosine, cosine),
                    hn::InterleaveWholeUpper(kTag, hn::Neg(sine), sine));
  }

  static HWY_INLINE void turn_neighbours(float* u, int64_t count, Vec cosines, Vec signed_sines) {
    const Vec both = load(u, count);
    store(hn::MulAdd(hn::Reverse2(kTag, both), signed_sines, hn::Mul(both, cosines)), u, count);
  }
};

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
