// What the GEMMs for fp32 activations share. They run on the fp16 tensor cores, with fp32's
// accuracy.
//
// An operand is scaled by a power of two that puts its largest element near fp16's largest number,
// and split into a head and a tail of fp16, which hold 22 of its bits. Three of the four products
// matter. A 16-bit weight has no tail, which leaves two.
//
// A first kernel splits x, with a scale for each token. The weights are operand A, and are split in
// registers, with a scale for each row and K step. Tensor cores truncate as they add, so each
// step's sums start from zero, and are added up outside them.
#pragma once

#include "cuda/arch/mma_tile.cuh"
#include "cuda/gemm/epilogue.cuh"
#include "ops/gemm.h"

namespace ssmrt::cuda::split_fp16 {

inline constexpr int kStep = kTileSide;  // inputs
inline constexpr int kFeatures = 128;    // of a block, which has a warp for every 16
inline constexpr int kPanelBytes = kFeatures * 128;

// A step of the weights is this many swizzled panels with rows of 128 bytes.
template <class W>
inline constexpr int kPanels = sizeof(W) / 2;

// x, with K padded to whole steps. Within a step it is in the order in which lanes read the
// weights.
struct Inputs {
  __half* parts;   // (m, steps, head or tail, kStep)
  float* factors;  // (m): the inverse of each scale
  int steps;

  SSMRT_INLINE int64_t pitch() const { return int64_t{steps} * 2 * kStep; }
};

std::optional<Declined> declines(const Gemm& gemm);
// Enqueues the first kernel.
Inputs split_inputs(const Gemm& gemm, const Context& context);

// The power of two that takes `largest` to between 2^14 and 2^15, as far as fp32 has one.
struct Scale {
  float factor = 1, inverse = 1;

  Scale() = default;
  __device__ __forceinline__ explicit Scale(float largest) {
    const int exponent = max(__float_as_int(largest) >> 23, 15) - 14;
    inverse = __int_as_float(exponent << 23);
    factor = __int_as_float((254 - exponent) << 23);
  }
};

// The tails of a pair whose heads are `head`.
__device__ __forceinline__ uint32_t tails_of(float low, float high, uint32_t head) {
  const float2 kept = unpack<__half>(head);
  return pack<__half>(low - kept.x, high - kept.y);
}

// A warp's 16 rows of one step. A lane reads whole vectors, chosen to avoid bank conflicts.
template <class W>
struct Weights {
  FragmentA head, tail;
  float factors[2];  // the inverse scales of this lane's two rows

  __device__ __forceinline__ explicit Weights(const char* panels) {
    constexpr int kCount = 16 / sizeof(W);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half;
      float values[16 / kCount][kCount], largest = 0;
#pragma unroll
      for (int j = 0; j < 16 / kCount; ++j) {
        const int offset = j / 2 * kPanelBytes + swizzle_offset(row, threadIdx.x % 4 * 2 + j % 2);
        load_floats(reinterpret_cast<const W*>(panels + offset), values[j]);
#pragma unroll
        for (float value : values[j]) largest = fmaxf(largest, fabsf(value));
      }
      Scale scale;
      if constexpr (!kIsHalf<W>) {
        largest = fmaxf(largest, __shfl_xor_sync(kFullMask, largest, 1));
        scale = Scale(fmaxf(largest, __shfl_xor_sync(kFullMask, largest, 2)));
      }
      factors[half] = scale.inverse;
#pragma unroll
      for (int i = 0; i < 16; i += 2) {
        const float* pair = &values[i / kCount][i % kCount];
        const float low = pair[0] * scale.factor, high = pair[1] * scale.factor;
        const uint32_t heads = head.at[i / 4][half + i % 4] = pack<__half>(low, high);
        if (sizeof(W) == 4) tail.at[i / 4][half + i % 4] = tails_of(low, high, heads);
      }
    }
  }

  template <int kBlocks>
  __device__ __forceinline__ void add(float (&sums)[kBlocks][4],
                                      const float (&step)[kBlocks][4]) const {
#pragma unroll
    for (int i = 0; i < 4 * kBlocks; ++i) {
      sums[i / 4][i % 4] = fmaf(step[i / 4][i % 4], factors[i / 2 % 2], sums[i / 4][i % 4]);
    }
  }
};

// Stores a warp's sums. The block's tile starts at `first_feature` and `first_token`.
template <int kBlocks>
__device__ __forceinline__ void store(const Gemm& gemm, const Inputs& x, int first_feature,
                                      int first_token, const float (&sums)[kBlocks][4]) {
  const int feature = first_feature + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  const int own_token = first_token + threadIdx.x % 4 * 2, tokens = gemm.m - own_token;
  const bool exists[2] = {feature < gemm.n, feature + 8 < gemm.n};
  const auto* bias = static_cast<const float*>(gemm.projection.bias);
  float biases[2], factors[2 * kBlocks];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    biases[half] = bias && exists[half] ? bias[feature + 8 * half] : 0;
  }
#pragma unroll
  for (int i = 0; i < 2 * kBlocks; ++i) {
    const int token = i / 2 * 8 + i % 2;
    factors[i] = token < tokens ? x.factors[own_token + token] : 0;
  }
#pragma unroll
  for (int i = 0; i < 2 * kBlocks; ++i) {
    const int token = i / 2 * 8 + i % 2;
    float* y = element<float>(gemm.y, own_token + token, feature);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float value = fmaf(sums[i / 2][2 * half + i % 2], factors[i], biases[half]);
      if (token < tokens && exists[half]) y[8 * half] = value;
    }
  }
}

}  // namespace ssmrt::cuda::split_fp16
