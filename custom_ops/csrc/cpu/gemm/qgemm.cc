// Each output has a SIMD lane. Memory bandwidth bounds decode, and integer throughput prefill.
//
// x86 multiplies unsigned bytes by signed ones, so the weights have an offset, and each integer sum
// starts from the correction for it. The sum also starts from the bits of the float 1.5 * 2^23.
// Read as a float, the finished sum is then that number plus the dot product, so one FMA converts
// and scales it.
#include "cpu/gemm/qgemm.h"

#include <cstring>

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

constexpr hn::RebindToSigned<Tag> kIntegers;
constexpr hn::Repartition<uint8_t, Tag> kBytes;
constexpr hn::Repartition<int8_t, Tag> kSigned;
constexpr hn::Repartition<int16_t, Tag> kShorts;
using Shorts = hn::Vec<decltype(kShorts)>;
using Integers = hn::Vec<decltype(kIntegers)>;
using Bytes = hn::Vec<decltype(kBytes)>;

constexpr int64_t kSide = QuantizedMatrix::kSide;
constexpr int kGroups = kSide / 4;
constexpr float kMagic = 12582912.0f;
constexpr int32_t kMagicBits = 0x4B400000;

constexpr int32_t weight_offset(int bits, ByteProduct product) {
  return bits == 4 ? 8 : HWY_ARCH_ARM_A64 && product != ByteProduct::kPairs ? 0 : 128;
}

// This is inline assembly, so that one instruction does not need another build of all the kernels.
HWY_INLINE Integers add_dot_product(Integers sum, [[maybe_unused]] Bytes weights,
                                    [[maybe_unused]] Integers inputs) {
#if HWY_TARGET == HWY_AVX3
  asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(weights.raw), "v"(inputs.raw));
#elif HWY_TARGET == HWY_AVX2
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum.raw) : "x"(weights.raw), "x"(inputs.raw));
#elif HWY_ARCH_ARM_A64 && defined(__ARM_FEATURE_DOTPROD)
  sum.raw = vdotq_s32(sum.raw, vreinterpretq_s8_u8(weights.raw), vreinterpretq_s8_s32(inputs.raw));
#elif HWY_ARCH_ARM_A64
  asm(".arch armv8.2-a+dotprod+i8mm\n sdot %0.4s, %1.16b, %2.16b"
      : "+w"(sum.raw)
      : "w"(weights.raw), "w"(inputs.raw));
#endif
  return sum;
}

HWY_INLINE Integers group_of(const QuantizedInputs& run, int group) {
  int32_t four;
  std::memcpy(&four, run.integers + 4 * group, sizeof four);
  return hn::Set(kIntegers, four);
}

// Keeps the compiler from regrouping a chain of sums, which makes it spill their terms.
template <class V>
HWY_INLINE V in_order(V sum) {
#if HWY_ARCH_X86
  auto raw = sum.raw;
  asm("" : "+v"(raw));
  sum.raw = raw;
#endif
  return sum;
}

HWY_INLINE Bytes low_nibbles(Bytes bytes) { return hn::And(bytes, hn::Set(kBytes, 15)); }
HWY_INLINE Bytes high_nibbles(Bytes bytes) { return hn::ShiftRight<4>(bytes); }

// The sums of neighbouring products of unsigned weights and signed inputs.
template <class Inputs>
HWY_INLINE Shorts pair_products(Bytes weights, Inputs inputs) {
  return hn::SatWidenMulPairwiseAdd(kShorts, weights, hn::BitCast(kSigned, inputs));
}

HWY_INLINE Integers widened_sums(Shorts pairs, int16_t factor) {
  return hn::WidenMulPairwiseAdd(kIntegers, pairs, hn::Set(kShorts, factor));
}

HWY_INLINE Vec scales_of(const uint8_t* tile, int64_t output) {
  const hn::Rebind<hwy::float16_t, Tag> halves;
  const auto bits = hn::LoadU(hn::Repartition<uint8_t, decltype(halves)>(), tile + 2 * output);
  return hn::PromoteTo(kTag, hn::BitCast(halves, bits));
}

HWY_INLINE Bytes stored_group(const uint8_t* tile, int group, int64_t output) {
  return hn::LoadU(kBytes, tile + QuantizedMatrix::kScaleBytes + 4 * (group * kSide + output));
}

HWY_INLINE void add_scaled(Integers total, Vec scale, Vec shift, Vec weight_scales, float* sum) {
  const Vec biased = hn::BitCast(kTag, total);
  const Vec product = HWY_NATIVE_FMA ? hn::MulAdd(biased, scale, shift)
                                     : hn::Mul(hn::Sub(biased, splat(kMagic)), scale);
  store(hn::MulAdd(product, weight_scales, load(sum)), sum);
}

// The weights of one group and one vector of outputs, as bytes with their offset.
template <int kBits, ByteProduct kProduct>
HWY_INLINE Bytes group_weights(const uint8_t* tile, int group, int64_t output) {
  const Bytes stored = stored_group(tile, group % kBits, output);
  if constexpr (kBits == 4) return group < 4 ? low_nibbles(stored) : high_nibbles(stored);
  return hn::Xor(stored, hn::Set(kBytes, weight_offset(kBits, kProduct)));
}

template <int kTokens, int kColumns>
HWY_INLINE void add_dot_products(const Bytes (&weights)[kColumns][kGroups],
                                 const Vec (&scales)[kColumns], const QuantizedInputs* runs,
                                 float* sums) {
  Integers totals[kTokens][kColumns];
  SSMRT_UNROLL
  for (int i = 0; i < kTokens * kColumns; ++i) {
    totals[i / kColumns][i % kColumns] = hn::Set(kIntegers, runs[i / kColumns].start);
  }
  SSMRT_UNROLL
  for (int i = 0; i < kGroups * kTokens; ++i) {
    const int g = i / kTokens, t = i % kTokens;
    const Integers inputs = group_of(runs[t], g);
    SSMRT_UNROLL
    for (int c = 0; c < kColumns; ++c)
      totals[t][c] = add_dot_product(totals[t][c], weights[c][g], inputs);
  }
  SSMRT_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    const Vec scale = splat(runs[t].scale), shift = splat(runs[t].shift);
    SSMRT_UNROLL
    for (int c = 0; c < kColumns; ++c) {
      add_scaled(totals[t][c], scale, shift, scales[c], sums + t * kSide + c * kLanes);
    }
  }
}

// Multiplies one tile with all the tokens, with its weights kept in registers.
template <int kBits>
void add_tile_by_dots(const uint8_t* tile, const QuantizedInputs* runs, int64_t tokens,
                      float* sums) {
  constexpr int kColumns = kRegisters == 32 ? 2 : 1;
  constexpr int kTogether = 4;  // hides the dot product's latency
  for (int64_t output = 0; output < kSide; output += kColumns * kLanes) {
    Bytes weights[kColumns][kGroups];
    Vec scales[kColumns];
    SSMRT_UNROLL
    for (int c = 0; c < kColumns; ++c) {
      scales[c] = scales_of(tile, output + c * kLanes);
      SSMRT_UNROLL
      for (int g = 0; g < kGroups; ++g) {
        weights[c][g] = group_weights<kBits, ByteProduct::kDot>(tile, g, output + c * kLanes);
      }
    }
    int64_t t = 0;
    for (; t + kTogether <= tokens; t += kTogether) {
      add_dot_products<kTogether>(weights, scales, runs + t, sums + t * kSide + output);
    }
    for (; t < tokens; ++t)
      add_dot_products<1>(weights, scales, runs + t, sums + t * kSide + output);
  }
}

#if HWY_ARCH_ARM_A64
// sums (2 tokens, 2 outputs) += inputs (2 tokens, 8) * weights (2 outputs, 8)^T.
HWY_INLINE Integers add_matrix_product(Integers sums, Integers inputs, Integers weights) {
#ifdef __ARM_FEATURE_MATMUL_INT8
  sums.raw =
      vmmlaq_s32(sums.raw, vreinterpretq_s8_s32(inputs.raw), vreinterpretq_s8_s32(weights.raw));
#else
  asm(".arch armv8.2-a+dotprod+i8mm\n smmla %0.4s, %1.16b, %2.16b"
      : "+w"(sums.raw)
      : "w"(inputs.raw), "w"(weights.raw));
#endif
  return sums;
}

// Multiplies eight outputs at a time with each pair of tokens, in half the dot products'
// instructions. A last token without a partner takes those.
template <int kBits>
void add_tile_by_matrices(const uint8_t* tile, const QuantizedInputs* runs, int64_t tokens,
                          float* sums) {
  constexpr int kColumns = 2, kEights = kGroups / 2;
  const int64_t paired = tokens / 2 * 2;
  for (int64_t output = 0; paired > 0 && output < kSide; output += kColumns * kLanes) {
    Integers weights[2 * kColumns][kEights];  // of each pair of outputs
    Vec scales[kColumns];
    SSMRT_UNROLL
    for (int i = 0; i < kColumns * kEights; ++i) {
      const int c = i / kEights, e = i % kEights;
      const auto group = [&](int g) SSMRT_INLINE_LAMBDA {
        return hn::BitCast(
            kIntegers, group_weights<kBits, ByteProduct::kMatrix>(tile, g, output + c * kLanes));
      };
      weights[2 * c][e] = hn::InterleaveLower(kIntegers, group(2 * e), group(2 * e + 1));
      weights[2 * c + 1][e] = hn::InterleaveUpper(kIntegers, group(2 * e), group(2 * e + 1));
      scales[c] = scales_of(tile, output + c * kLanes);
    }
    for (int64_t t = 0; t < paired; t += 2) {
      const auto of_both = [&](int e) SSMRT_INLINE_LAMBDA {
        const int8x8_t first = vld1_s8(runs[t].integers + 8 * e);
        return Integers(
            vreinterpretq_s32_s8(vcombine_s8(first, vld1_s8(runs[t + 1].integers + 8 * e))));
      };
      const Integers start = hn::ConcatLowerLower(kIntegers, hn::Set(kIntegers, runs[t + 1].start),
                                                  hn::Set(kIntegers, runs[t].start));
      Integers totals[2 * kColumns] = {start, start, start, start};
      SSMRT_UNROLL
      for (int e = 0; e < kEights; ++e) {
        const Integers inputs = of_both(e);
        SSMRT_UNROLL
        for (int o = 0; o < 2 * kColumns; ++o)
          totals[o] = add_matrix_product(totals[o], inputs, weights[o][e]);
      }
      SSMRT_UNROLL
      for (int i = 0; i < 2 * kColumns; ++i) {
        const int c = i / 2, own = i % 2;
        const Integers total =
            own ? hn::ConcatUpperUpper(kIntegers, totals[2 * c + 1], totals[2 * c])
                : hn::ConcatLowerLower(kIntegers, totals[2 * c + 1], totals[2 * c]);
        add_scaled(total, splat(runs[t + own].scale), splat(runs[t + own].shift), scales[c],
                   sums + (t + own) * kSide + output + c * kLanes);
      }
    }
  }
  if (paired < tokens) add_tile_by_dots<kBits>(tile, runs + paired, 1, sums + paired * kSide);
}
#endif

// A tile as nibbles, whose 16-bit sums reach at most 16 * 15 * 127. Sums of pairs of whole bytes
// would saturate, so an 8-bit weight is two nibbles.
template <int kBits>
struct Nibbles {
  static constexpr int kPlanes = kBits / 4;
  Bytes weights[kSide / kLanes][kGroups][kPlanes];
  Vec scales[kSide / kLanes];
};

template <int kTokens, int kColumns, int kBits>
HWY_INLINE void add_pair_products(const Nibbles<kBits>& tile, int column,
                                  const QuantizedInputs* runs, float* sums) {
  constexpr int kPlanes = kBits / 4, kWidth = kColumns * kPlanes;
  Shorts totals[kTokens][kWidth];
  SSMRT_UNROLL
  for (int g = 0; g < kGroups; ++g) {
    Integers inputs[kTokens];
    SSMRT_UNROLL
    for (int t = 0; t < kTokens; ++t) inputs[t] = group_of(runs[t], g);
    SSMRT_UNROLL
    for (int i = 0; i < kWidth * kTokens; ++i) {
      const int w = i / kTokens, t = i % kTokens;
      const Shorts pairs =
          pair_products(tile.weights[column + w / kPlanes][g][w % kPlanes], inputs[t]);
      totals[t][w] = in_order(g == 0 ? pairs : hn::Add(totals[t][w], pairs));
    }
  }
  SSMRT_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    const Vec scale = splat(runs[t].scale), shift = splat(runs[t].shift);
    const Integers start = hn::Set(kIntegers, runs[t].start);
    SSMRT_UNROLL
    for (int c = 0; c < kColumns; ++c) {
      Integers total = hn::Add(start, widened_sums(totals[t][c * kPlanes], 1));
      if constexpr (kPlanes == 2) total = hn::Add(total, widened_sums(totals[t][2 * c + 1], 16));
      add_scaled(total, scale, shift, tile.scales[column + c],
                 sums + t * kSide + (column + c) * kLanes);
    }
  }
}

template <int kBits>
void add_tile_by_pairs(const uint8_t* stored, const QuantizedInputs* runs, int64_t tokens,
                       float* sums) {
  constexpr int kVectors = kSide / kLanes, kColumns = std::min(kVectors, 16 / kBits);
  Nibbles<kBits> tile;
  for (int c = 0; c < kVectors; ++c) {
    tile.scales[c] = scales_of(stored, c * kLanes);
    SSMRT_UNROLL
    for (int g = 0; g < kGroups; ++g) {
      const Bytes weights = group_weights<kBits, ByteProduct::kPairs>(stored, g, c * kLanes);
      tile.weights[c][g][0] = kBits == 4 ? weights : low_nibbles(weights);
      if constexpr (kBits == 8) tile.weights[c][g][1] = high_nibbles(weights);
    }
  }
  int64_t t = 0;
  for (; t + 2 <= tokens; t += 2) {
    for (int c = 0; c < kVectors; c += kColumns) {
      asm volatile("" : : "r"(&tile) : "memory");  // or the tile is copied into spilled registers
      add_pair_products<2, kColumns>(tile, c, runs + t, sums + t * kSide);
    }
  }
  for (int c = 0; t < tokens && c < kVectors; c += kColumns) {
    add_pair_products<1, kColumns>(tile, c, runs + t, sums + t * kSide);
  }
}

// Without a dot product instruction, unpacking a tile costs more than multiplying it with one
// token. So this multiplies the bytes in their stored order. For 8-bit weights, it moves their
// signs to the inputs.
template <int kBits>
void add_tile_as_read(const uint8_t* tile, const QuantizedInputs* run, int64_t /*tokens*/,
                      float* sums) {
  constexpr int kColumns = kSide / kLanes;
  // The sums have 32 bits for 8-bit weights, and 16 for nibbles.
  using Sums = std::conditional_t<kBits == 8, Integers, Shorts>;
  Sums totals[kColumns];
  SSMRT_UNROLL
  for (int i = 0; i < kBits * kColumns; ++i) {
    const int g = i / kColumns, c = i % kColumns;
    const Bytes stored = stored_group(tile, g, c * kLanes);
    const auto inputs = hn::BitCast(kSigned, group_of(*run, g));
    Sums products;
    if constexpr (kBits == 8) {
      const auto weights = hn::BitCast(kSigned, stored);
      const auto signs = hn::IfNegativeThenNegOrUndefIfZero(weights, inputs);
      products = widened_sums(pair_products(hn::BitCast(kBytes, hn::Abs(weights)), signs), 1);
    } else {
      products = hn::Add(pair_products(low_nibbles(stored), inputs),
                         pair_products(high_nibbles(stored), group_of(*run, g + 4)));
    }
    totals[c] = g == 0 ? products : in_order(hn::Add(totals[c], products));
  }
  const Vec scale = splat(run->scale), shift = splat(run->shift);
  SSMRT_UNROLL
  for (int c = 0; c < kColumns; ++c) {
    Integers total;
    if constexpr (kBits == 8) {
      total = hn::Add(totals[c], hn::Set(kIntegers, kMagicBits));
    } else {
      total = hn::Add(widened_sums(totals[c], 1), hn::Set(kIntegers, run->start));
    }
    add_scaled(total, scale, shift, scales_of(tile, c * kLanes), sums + c * kLanes);
  }
}

template <int kBits>
auto tile_kernel([[maybe_unused]] ByteProduct product, int64_t tokens) {
#if HWY_ARCH_ARM_A64
  if (product == ByteProduct::kMatrix) return add_tile_by_matrices<kBits>;
#endif
  if constexpr (HWY_ARCH_ARM_A64 || (HWY_ARCH_X86 && kLanes > 4)) {
    if (product != ByteProduct::kPairs) return add_tile_by_dots<kBits>;
  }
  return tokens == 1 ? &add_tile_as_read<kBits> : &add_tile_by_pairs<kBits>;
}

void round_run(const float* inputs, int32_t weight_offset, QuantizedInputs& run) {
  // Compared as integers, magnitudes keep their order and NaN is the largest, so a NaN reaches the
  // scale.
  Integers greatest = hn::Zero(kIntegers);
  SSMRT_UNROLL
  for (int i = 0; i < kSide; i += kLanes) {
    greatest = hn::Max(greatest, hn::BitCast(kIntegers, hn::Abs(load(inputs + i))));
  }
  // Clearing the scale's last two bits makes its product with kMagic exact.
  const float step = hwy::BitCastScalar<float>(hn::ReduceMax(kIntegers, greatest)) * (1.0f / 127);
  const float scale = hwy::BitCastScalar<float>(hwy::BitCastScalar<int32_t>(step) & ~3);
  const Vec inverse = splat(scale > 0 ? 1 / scale : 0);

  const hn::Rebind<int8_t, Tag> narrow;
  Integers sum = hn::Zero(kIntegers);
  SSMRT_UNROLL
  for (int i = 0; i < kSide; i += kLanes) {
    const Vec shifted = hn::MulAdd(load(inputs + i), inverse, splat(kMagic));
    const Integers rounded = hn::ShiftRight<24>(hn::ShiftLeft<24>(hn::BitCast(kIntegers, shifted)));
    hn::StoreU(hn::DemoteTo(narrow, rounded), narrow, run.integers + i);
    sum = hn::Add(sum, rounded);
  }
  run.start = kMagicBits - weight_offset * hn::ReduceSum(kIntegers, sum);
  run.scale = scale;
  run.shift = -kMagic * scale;
}

}  // namespace

QuantizedGemm::QuantizedGemm(const QuantizedMatrix& weight, int64_t tokens, ByteProduct product)
    : weight_(weight),
      tokens_(tokens),
      weight_offset_(weight_offset(weight.bits, product)),
      add_tile_(weight.bits == 4 ? tile_kernel<4>(product, tokens)
                                 : tile_kernel<8>(product, tokens)),
      runs_(new QuantizedInputs[weight.blocks * tokens]) {}

// The hardware's prefetcher stops at the end of each page.
void QuantizedGemm::prefetch_after(const uint8_t* tile) const {
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(tile) + 4096;
  for (int64_t i = 0; i < weight_.tile_bytes(); i += kLineBytes) prefetch_line(ahead + i);
}

void QuantizedGemm::round(int64_t token, const float* inputs, int64_t count) const {
  const int64_t whole = count / kSide;
  for (int64_t block = 0; block < whole; ++block) {
    round_run(inputs + block * kSide, weight_offset_, runs_[block * tokens_ + token]);
  }
  if (whole == weight_.blocks) return;
  float last[kSide] = {};
  std::copy(inputs + whole * kSide, inputs + count, last);
  round_run(last, weight_offset_, runs_[whole * tokens_ + token]);
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
