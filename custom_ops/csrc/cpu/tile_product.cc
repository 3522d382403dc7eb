// A tile's weights stay in registers while the tokens pass, with a lane for each output, so one
// kernel serves decoding, which memory bounds, and prompts, which the multipliers bound.
//
// x86 multiplies unsigned bytes by signed ones, so weights carry an offset, which each integer sum
// starts by taking away. It also starts with the bits of the float 1.5 * 2^23, which makes the
// finished sum that float plus the product: converting and scaling it is one multiply-add.
#include "cpu/tile_product.h"

#include <cstring>

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

constexpr hn::RebindToSigned<Tag> kIntegers;
constexpr hn::Repartition<uint8_t, Tag> kBytes;
using Integers = hn::Vec<decltype(kIntegers)>;
using Bytes = hn::Vec<decltype(kBytes)>;

constexpr int64_t kSide = Tiles::kSide;
constexpr int kGroups = kSide / 4;
constexpr float kMagic = 12582912.0f;
constexpr int32_t kMagicBits = 0x4B400000;

constexpr int32_t weight_offset(int bits, ByteProduct product) {
  return bits == 4 ? 8 : HWY_ARCH_ARM_A64 && product == ByteProduct::kDot ? 0 : 128;
}

// Assembly, so that this one instruction does not need a build of its own.
HWY_INLINE Integers add_dot_product(Integers sum, [[maybe_unused]] Bytes weights,
                                    [[maybe_unused]] Integers inputs) {
#if HWY_TARGET == HWY_AVX3
  asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(weights.raw), "v"(inputs.raw));
#elif HWY_TARGET == HWY_AVX2
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum.raw) : "x"(weights.raw), "x"(inputs.raw));
#elif HWY_ARCH_ARM_A64 && defined(__ARM_FEATURE_DOTPROD)
  sum.raw = vdotq_s32(sum.raw, vreinterpretq_s8_u8(weights.raw), vreinterpretq_s8_s32(inputs.raw));
#elif HWY_ARCH_ARM_A64
  asm(".arch armv8.2-a+dotprod\n sdot %0.4s, %1.16b, %2.16b"
      : "+w"(sum.raw)
      : "w"(weights.raw), "w"(inputs.raw));
#endif
  return sum;
}

HWY_INLINE Integers group_of(const RoundedRun& run, int group) {
  int32_t four;
  std::memcpy(&four, run.integers + 4 * group, sizeof four);
  return hn::Set(kIntegers, four);
}

HWY_INLINE Bytes low_nibbles(Bytes bytes) { return hn::And(bytes, hn::Set(kBytes, 15)); }
HWY_INLINE Bytes high_nibbles(Bytes bytes) { return hn::ShiftRight<4>(bytes); }

// A vector's worth of a tile's outputs.
template <int kBits, ByteProduct kProduct>
struct TileColumn {
  // Sums of pairs of whole bytes would saturate, so there 8-bit weights go as two nibbles.
  static constexpr bool kSplit = kBits == 8 && kProduct == ByteProduct::kPairs;
  Bytes low[kGroups], high[kSplit ? kGroups : 1];
  Vec scales;

  HWY_INLINE void read(const uint8_t* tile, int64_t output) {
    const hn::Rebind<hwy::float16_t, Tag> halves;
    const auto bits = hn::LoadU(hn::Repartition<uint8_t, decltype(halves)>(), tile + 2 * output);
    scales = hn::PromoteTo(kTag, hn::BitCast(halves, bits));
    SSMRT_UNROLL
    for (int g = 0; g < kBits; ++g) {
      const Bytes stored = hn::LoadU(kBytes, tile + Tiles::kScaleBytes + 4 * (g * kSide + output));
      if constexpr (kBits == 4) {
        low[g] = low_nibbles(stored);
        low[g + 4] = high_nibbles(stored);
      } else {
        low[g] = hn::Xor(stored, hn::Set(kBytes, weight_offset(kBits, kProduct)));
        if constexpr (kSplit) {
          high[g] = high_nibbles(low[g]);
          low[g] = low_nibbles(low[g]);
        }
      }
    }
  }
};

// `factor` times the products with nibbles, whose 16-bit sums reach at most 16 * 15 * 127.
HWY_INLINE Integers nibble_products(const Bytes (&nibbles)[kGroups], const RoundedRun& run,
                                    int16_t factor) {
  const hn::Repartition<int16_t, Tag> shorts;
  auto sum = hn::Zero(shorts);
  SSMRT_UNROLL
  for (int g = 0; g < kGroups; ++g) {
    const auto inputs = hn::BitCast(hn::Repartition<int8_t, Tag>(), group_of(run, g));
    sum = hn::Add(sum, hn::SatWidenMulPairwiseAdd(shorts, nibbles[g], inputs));
  }
  return hn::WidenMulPairwiseAdd(kIntegers, sum, hn::Set(shorts, factor));
}

template <int kTokens, int kColumns, int kBits, ByteProduct kProduct>
HWY_INLINE void add_tokens(const TileColumn<kBits, kProduct> (&columns)[kColumns],
                           const RoundedRun* runs, float* sums) {
  Integers totals[kTokens][kColumns];
  SSMRT_UNROLL
  for (int i = 0; i < kTokens * kColumns; ++i) {
    const int t = i / kColumns, c = i % kColumns;
    Integers total = hn::Set(kIntegers, runs[t].start);
    if constexpr (kProduct == ByteProduct::kPairs) {
      total = hn::Add(total, nibble_products(columns[c].low, runs[t], 1));
      if constexpr (kBits == 8)
        total = hn::Add(total, nibble_products(columns[c].high, runs[t], 16));
    }
    totals[t][c] = total;
  }
  if constexpr (kProduct == ByteProduct::kDot) {
    SSMRT_UNROLL
    for (int i = 0; i < kGroups * kTokens; ++i) {
      const int g = i / kTokens, t = i % kTokens;
      const Integers inputs = group_of(runs[t], g);
      SSMRT_UNROLL
      for (int c = 0; c < kColumns; ++c)
        totals[t][c] = add_dot_product(totals[t][c], columns[c].low[g], inputs);
    }
  }
  SSMRT_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    const Vec scale = splat(runs[t].scale), shift = splat(runs[t].shift);
    SSMRT_UNROLL
    for (int c = 0; c < kColumns; ++c) {
      const Vec total = hn::BitCast(kTag, totals[t][c]);
      const Vec product = HWY_NATIVE_FMA ? hn::MulAdd(total, scale, shift)
                                         : hn::Mul(hn::Sub(total, splat(kMagic)), scale);
      float* sum = sums + t * kSide + c * kLanes;
      store(hn::MulAdd(product, columns[c].scales, load(sum)), sum);
    }
  }
}

template <int kBits, ByteProduct kProduct>
void add_tile(const uint8_t* tile, const RoundedRun* runs, int64_t tokens, float* sums) {
  using Column = TileColumn<kBits, kProduct>;
  constexpr int kColumns = kRegisters == 32 && !Column::kSplit ? 2 : 1;
  constexpr int kTogether =
      kProduct == ByteProduct::kDot ? 4 : 1;  // hides the dot product's latency
  for (int64_t output = 0; output < kSide; output += kColumns * kLanes) {
    Column columns[kColumns];
    SSMRT_UNROLL
    for (int c = 0; c < kColumns; ++c) columns[c].read(tile, output + c * kLanes);
    int64_t t = 0;
    for (; kTogether > 1 && t + kTogether <= tokens; t += kTogether) {
      add_tokens<kTogether>(columns, runs + t, sums + t * kSide + output);
    }
    for (; t < tokens; ++t) add_tokens<1>(columns, runs + t, sums + t * kSide + output);
  }
}

void round_run(const float* inputs, int32_t weight_offset, RoundedRun& run) {
  // As integers, magnitudes keep their order and NaN is the greatest, so it becomes the scale.
  Integers greatest = hn::Zero(kIntegers);
  SSMRT_UNROLL
  for (int i = 0; i < kSide; i += kLanes) {
    greatest = hn::Max(greatest, hn::BitCast(kIntegers, hn::Abs(load(inputs + i))));
  }
  // Without its last two bits, the scale's product with kMagic is exact.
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

TileProduct::TileProduct(const Tiles& weight, int64_t tokens, ByteProduct product)
    : weight_(weight),
      tokens_(tokens),
      weight_offset_(weight_offset(weight.bits, product)),
      add_tile_(weight.bits == 4 ? add_tile<4, ByteProduct::kPairs>
                                 : add_tile<8, ByteProduct::kPairs>),
      runs_(new RoundedRun[weight.blocks * tokens]) {
  if constexpr (HWY_ARCH_ARM_A64 || (HWY_ARCH_X86 && kLanes > 4)) {
    if (product == ByteProduct::kDot) {
      add_tile_ =
          weight.bits == 4 ? add_tile<4, ByteProduct::kDot> : add_tile<8, ByteProduct::kDot>;
    }
  }
}

// The hardware's prefetcher stops at the end of each page.
void TileProduct::prefetch_after(const uint8_t* tile) const {
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(tile) + 4096;
  for (int64_t i = 0; i < weight_.tile_bytes(); i += kLineBytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + i), 0, 2);
  }
}

void TileProduct::round(int64_t token, const float* inputs, int64_t count) const {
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
