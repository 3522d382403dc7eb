#include "cpu/gemm/bf16_blocks.h"

#include "cpu/simd/transpose.h"

#if SSMRT_AMX

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

constexpr hn::RebindToSigned<Tag> kWordTag;
constexpr hn::Repartition<uint16_t, Tag> kHalfWordTag;
constexpr int64_t kPairs = kBlockSide / 2;
constexpr int kPrecision = parts_of(DType::kFloat32);  // parts i and j matter if i + j is below it

// Rounds to the nearest bf16, which is then the upper half of each lane.
HWY_INLINE auto rounded_halves(Vec values) {
  const auto bits = hn::BitCast(kWordTag, values);
  const auto is_number = hn::RebindMask(kWordTag, hn::Eq(values, values));
  return hn::BitCast(kHalfWordTag,
                     hn::MaskedAddOr(bits, is_number, bits, hn::Set(kWordTag, 0x8000)));
}

HWY_INLINE Vec upper_halves(hn::Vec<decltype(kHalfWordTag)> halves) {
  return hn::BitCast(kTag, hn::OddEven(halves, hn::Zero(kHalfWordTag)));
}

// Stores two neighbours along K as words of a right operand, from word `at` of each part.
HWY_INLINE void store_pairs(Vec first, Vec second, Bf16Blocks to, int64_t at) {
  for (int part = 0;;) {
    const auto first_part = rounded_halves(first), second_part = rounded_halves(second);
    const auto low = hn::ShiftRight<16>(hn::BitCast(kWordTag, first_part));
    store(hn::BitCast(kTag, hn::OddEven(second_part, hn::BitCast(kHalfWordTag, low))),
          to.data[part].words + at);
    if (++part == to.parts) return;
    first = hn::Sub(first, upper_halves(first_part));
    second = hn::Sub(second, upper_halves(second_part));
  }
}

// One step of a left operand, of which `count` columns exist.
template <class T>
void pack_step(const void* data, int64_t stride, int64_t rows, int64_t count, Bf16Blocks to) {
  const T* from = static_cast<const T*>(data);
  for (int64_t r = 0; r < rows; ++r, from += stride) {
    if constexpr (hwy::IsSame<T, hwy::bfloat16_t>()) {
      const auto* bits = reinterpret_cast<const uint16_t*>(from);
      store(hn::BitCast(kTag, hn::LoadN(kHalfWordTag, bits, count)), to.data->words + r * kPairs);
    } else {
      Vec low = load_upcast(from, std::min(count, kLanes));
      Vec high = count > kLanes ? load_upcast(from + kLanes, count - kLanes) : zeros();
      for (int part = 0; part < to.parts; ++part) {
        const auto low_part = rounded_halves(low), high_part = rounded_halves(high);
        store(hn::BitCast(kTag, hn::ConcatOdd(kHalfWordTag, high_part, low_part)),
              to.data[part].words + r * kPairs);
        low = hn::Sub(low, upper_halves(low_part));
        high = hn::Sub(high, upper_halves(high_part));
      }
    }
  }
  for (int part = 0; part < to.parts; ++part) {
    fill(to.data[part].words + rows * kPairs, (kBlockSide - rows) * kPairs, 0.0f);
  }
}

// A quantised tile has groups of four inputs, in a word for each output.
template <int kBits>
void dequantize_tile(const uint8_t* tile, Bf16Blocks to) {
  for (int64_t output = 0; output < kBlockSide; output += kLanes) {
    const Vec scales = load_upcast(reinterpret_cast<const hwy::float16_t*>(tile) + output, kLanes);
    const auto* groups = reinterpret_cast<const int32_t*>(tile + QuantizedMatrix::kScaleBytes);
    SSMRT_UNROLL
    for (int group = 0; group < 8; ++group) {
      auto word = hn::LoadU(kWordTag, groups + group % kBits * kBlockSide + output);
      if (kBits == 4) word = hn::Xor(word, hn::Set(kWordTag, static_cast<int32_t>(0x88888888)));
      const auto weights = [&](int input) SSMRT_INLINE_LAMBDA {
        const int above = 32 - kBits - 8 * input - group / kBits * 4;
        const auto integers = hn::ShiftRight<32 - kBits>(hn::ShiftLeftSame(word, above));
        return hn::Mul(hn::ConvertTo(kTag, integers), scales);
      };
      store_pairs(weights(0), weights(1), to, 2 * group * kBlockSide + output);
      store_pairs(weights(2), weights(3), to, (2 * group + 1) * kBlockSide + output);
    }
  }
}

HWY_INLINE void prefetch_step(const Upcoming& upcoming, int64_t step) {
  uintptr_t line = upcoming.first + step * upcoming.step;
  for (int64_t i = upcoming.lines; i > 0; --i, line += upcoming.pitch) prefetch_line(line);
}

// Tiles 0 to 3 hold the sums, 4 and 5 the left block, and 6 and 7 the right block. Callers reuse
// the right operand first, so the left one is loaded with the hint that it need not stay there.
void multiply_on_amx(Bf16Blocks left, Bf16Blocks right, int64_t steps, float* sums, int64_t pitch,
                     bool adds, const Upcoming upcoming) {
  constexpr int64_t kLeftPitch = kPairs * sizeof(float), kRightPitch = 2 * kLeftPitch;
  const int64_t sums_pitch = pitch * sizeof(float);
  float* const lower = sums + kPairs * pitch;
  if (adds) {
    amx::stream<0>(sums, sums_pitch);
    amx::stream<1>(sums + kPairs, sums_pitch);
    amx::stream<2>(lower, sums_pitch);
    amx::stream<3>(lower + kPairs, sums_pitch);
  } else {
    amx::zero<0>(), amx::zero<1>(), amx::zero<2>(), amx::zero<3>();
  }
  for (int64_t step = 0; step < steps; ++step) {
    for (int j = right.parts - 1; j >= 0; --j) {
      const float* b = right.from_step(step).data[j].words;
      amx::load<6>(b, kRightPitch);
      amx::load<7>(b + kPairs, kRightPitch);
      for (int i = std::min(left.parts, kPrecision - j) - 1; i >= 0; --i) {
        const float* a = left.from_step(step).data[i].words;
        const bool is_loaded = left.parts == 1 && j + 1 < right.parts;
        if (!is_loaded) amx::stream<4>(a, kLeftPitch);
        amx::add_bf16_product<0, 4, 6>();
        amx::add_bf16_product<1, 4, 7>();
        if (!is_loaded) amx::stream<5>(a + kPairs * kPairs, kLeftPitch);
        amx::add_bf16_product<2, 5, 6>();
        amx::add_bf16_product<3, 5, 7>();
      }
    }
    prefetch_step(upcoming, step);
  }
  amx::store<0>(sums, sums_pitch);
  amx::store<1>(sums + kPairs, sums_pitch);
  amx::store<2>(lower, sums_pitch);
  amx::store<3>(lower + kPairs, sums_pitch);
}

template <Bf16Product kProduct>
HWY_INLINE Vec add_pair_product(Vec sum, Vec a, Vec b) {
  if constexpr (kProduct == Bf16Product::kDot) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
  } else {
    const hn::Repartition<hwy::bfloat16_t, Tag> pairs;
    return hn::Add(sum,
                   hn::WidenMulPairwiseAdd(kTag, hn::BitCast(pairs, a), hn::BitCast(pairs, b)));
  }
}

// Eight rows of the sums stay in registers at a time.
template <Bf16Product kProduct>
void multiply_in_vectors(Bf16Blocks left, Bf16Blocks right, int64_t steps, float* sums,
                         int64_t pitch, bool adds, const Upcoming upcoming) {
  constexpr int kVectors = 16;
  for (int64_t row = 0; row < kBlockSide; row += kVectors / 2) {
    const auto place = [&](int v) { return sums + (row + v / 2) * pitch + v % 2 * kLanes; };
    Vec own[kVectors];
    SSMRT_UNROLL
    for (int v = 0; v < kVectors; ++v) own[v] = adds ? load(place(v)) : zeros();
    for (int64_t step = 0; step < steps; ++step) {
      for (int j = right.parts - 1; j >= 0; --j) {
        for (int i = std::min(left.parts, kPrecision - j) - 1; i >= 0; --i) {
          const float* a = left.from_step(step).data[i].words + row * kPairs;
          const float* b = right.from_step(step).data[j].words;
          for (int64_t pair = 0; pair < kPairs; ++pair, b += kBlockSide) {
            SSMRT_UNROLL
            for (int v = 0; v < kVectors; ++v) {
              own[v] = add_pair_product<kProduct>(own[v], splat(a[v / 2 * kPairs + pair]),
                                                  load(b + v % 2 * kLanes));
            }
          }
        }
      }
      if (row == 0) prefetch_step(upcoming, step);
    }
    SSMRT_UNROLL
    for (int v = 0; v < kVectors; ++v) store(own[v], place(v));
  }
}

}  // namespace

void pack_left(DType type, Rows from, int64_t rows, int64_t depth, Bf16Blocks to) {
  const auto pack = type == DType::kFloat32   ? pack_step<float>
                    : type == DType::kFloat16 ? pack_step<hwy::float16_t>
                                              : pack_step<hwy::bfloat16_t>;
  for (int64_t k = 0; k < depth; k += kBlockSide, to = to.from_step(1)) {
    pack(Input(type, from).address(0, k), from.stride, rows, std::min(kBlockSide, depth - k), to);
  }
}

void pack_right_transposed(DType type, Rows from, int64_t rows, int64_t depth, Bf16Blocks to) {
  Bf16Block as_left[kPrecision];
  for (int64_t k = 0; k < depth; k += kBlockSide, to = to.from_step(1)) {
    pack_left(type, {Input(type, from).address(0, k), from.stride}, rows,
              std::min(kBlockSide, depth - k), {as_left, to.parts});
    for (int part = 0; part < to.parts; ++part) {
      transpose(as_left[part].words, kPairs, kBlockSide, kPairs, to.data[part].words, kBlockSide);
    }
  }
}

void pack_left_transposed(Rows from, int64_t depth, Bf16Block* to) {
  const auto row = [&](int64_t k) SSMRT_INLINE_LAMBDA {
    return k < depth ? hn::LoadU(kHalfWordTag, from.row<uint16_t>(k)) : hn::Zero(kHalfWordTag);
  };
  Bf16Block as_right;
  for (int64_t first = 0; first < depth; first += kBlockSide, ++to) {
    for (int64_t pair = 0; pair < kPairs; ++pair) {
      hn::StoreInterleaved2(row(first + 2 * pair), row(first + 2 * pair + 1), kHalfWordTag,
                            reinterpret_cast<uint16_t*>(as_right.words + pair * kBlockSide));
    }
    transpose(as_right.words, kBlockSide, kPairs, kBlockSide, to->words, kPairs);
  }
}

void pack_right(Matrix from, const float* factors, int64_t depth, Bf16Blocks to) {
  const auto row = [&](int64_t k, int64_t column) SSMRT_INLINE_LAMBDA {
    if (k >= depth) return zeros();
    const Vec values = load(from.data + k * from.pitch + column);
    return factors ? hn::Mul(values, splat(factors[k])) : values;
  };
  for (int64_t k = 0; k < round_up(depth, kBlockSide); k += 2) {
    SSMRT_UNROLL
    for (int64_t column = 0; column < kBlockSide; column += kLanes) {
      store_pairs(row(k, column), row(k + 1, column), to.from_step(k / kBlockSide),
                  k % kBlockSide * kPairs + column);
    }
  }
}

void pack_right(const QuantizedMatrix& matrix, const uint8_t* tiles, int64_t steps, Bf16Blocks to) {
  const auto dequantize = matrix.bits == 4 ? dequantize_tile<4> : dequantize_tile<8>;
  for (int64_t step = 0; step < steps; ++step) {
    dequantize(tiles + step * matrix.tile_bytes(), to.from_step(step));
  }
}

Bf16Multiplier::Bf16Multiplier(Bf16Product product) : product_(product) {
  static constexpr amx::Shapes kWholeTiles = {
      1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  if (product == Bf16Product::kAmx) registers_.emplace(kWholeTiles);
}

void Bf16Multiplier::operator()(Bf16Blocks left, Bf16Blocks right, int64_t steps, float* sums,
                                int64_t pitch, bool adds, const Upcoming& upcoming) const {
  const auto multiply = product_ == Bf16Product::kAmx ? multiply_on_amx
                        : product_ == Bf16Product::kDot
                            ? multiply_in_vectors<Bf16Product::kDot>
                            : multiply_in_vectors<Bf16Product::kEmulated>;
  multiply(left, right, steps, sums, pitch, adds, upcoming);
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
