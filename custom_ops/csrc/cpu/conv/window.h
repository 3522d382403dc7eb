// What the causal convolutions share: one token's output, from a window of input rows.
#pragma once

#include "cpu/simd/convert.h"
#include "cpu/simd/math.h"
#include "cpu/simd/transpose.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

// The size of a task. Its taps and window stay in the L1 cache.
constexpr int64_t vectors_in_conv_task(int64_t width) { return (1 << 12) / width / kLanes; }
constexpr int64_t tokens_in_conv_task(int64_t width) { return std::max<int64_t>(128, 4 * width); }

// Transposes the weights: taps[k][c] = weight[c][k]. In decoding this costs as much as the
// convolution itself, so the usual width has its own loop.
inline void gather_taps(const float* weight, int64_t channels, int64_t width, const Tile& taps) {
  int64_t c = 0;
  for (; width == 4 && c + kLanes <= channels; c += kLanes) {
    Vec tap[4];
    hn::LoadInterleaved4(kTag, weight + c * 4, tap[0], tap[1], tap[2], tap[3]);
    SSMRT_UNROLL
    for (int k = 0; k < 4; ++k) store(tap[k], taps[k] + c);
  }
  transpose_padded(weight + c * width, width, channels - c, width, taps[0] + c, taps.pitch());
}

// kWidth is 0 when the width is known only at run time.
template <int kWidth>
void convolve_taps(const float* const* window, const Tile& taps, int64_t width, const float* bias,
                   bool with_silu, int64_t count, float* out) {
  const float* const weights = taps[0];
  const int64_t pitch = taps.pitch();
  for_each_bundle(count, [&](auto vectors, int64_t c, int64_t lanes) SSMRT_INLINE_LAMBDA {
    constexpr int kCount = vectors;
    auto sum = load_or<kCount>(bias, c, lanes, 0.0f);
    for (int64_t k = 0; k < (kWidth > 0 ? kWidth : width); ++k) {
      const auto input = load<kCount>(window[k] + c, lanes);
      sum = SSMRT_EACH(hn::MulAdd(load(weights + k * pitch + c + i * kLanes), input[i], sum[i]));
    }
    if (with_silu) sum = silu(sum);
    store(sum, out + c, lanes);
  });
}

// `window` holds the `width` latest input rows, oldest first.
inline void convolve_token(const float* const* window, const Tile& taps, int64_t width,
                           const float* bias, bool with_silu, int64_t count, float* out) {
  const auto convolve = width == 4 ? convolve_taps<4> : convolve_taps<0>;
  convolve(window, taps, width, bias, with_silu, count, out);
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
