// A band of quantised weights on AMX, with the same integers and roundings as in qgemm.cc.
//
// A pass keeps the sums of 16 tokens by 16 outputs in vector registers. Both operands have new
// scales every 32 inputs, so each integer product goes through memory to be scaled, which bounds it.
// A product is stored two steps after it starts, and scaled after one more.
#include "cpu/gemm/qgemm.h"
#include "cpu/simd/amx.h"
#include "cpu/simd/convert.h"

#if SSMRT_AMX

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kAmxTokens = QuantizedGemm::kTokenMultiple;
constexpr int64_t kByteTile = QuantizedMatrix::kScaleBytes + QuantizedMatrix::kSide * QuantizedMatrix::kSide;
// Tiles 0 to 3 take turns to hold a product, 4 and 5 the inputs, and 6 and 7 the weights.
constexpr amx::Shapes kByteShapes = {
    1, {}, {64, 64, 64, 64, 32, 32, 64, 64}, {16, 16, 16, 16, 16, 16, 8, 8}};

struct AmxPass {
  const uint8_t* band;  // of 8-bit tiles
  int64_t blocks, output;
  const QuantizedInputs* runs;
  int64_t tokens;  // from one block's runs to the next's
  // With each block, it prefetches `lines` from `upcoming`, which then advances by `advance` bytes.
  uintptr_t upcoming;
  int64_t lines, advance;
};

void run_amx_pass(const AmxPass pass, float* sums) {
  constexpr hn::RebindToSigned<Tag> kWords;
  HWY_ALIGN int32_t products[4][kAmxTokens * kLanes];
  Vec totals[kAmxTokens];
  SSMRT_UNROLL
  for (Vec& total : totals) total = zeros();
  const auto step = [&](auto turn, int64_t block) SSMRT_INLINE_LAMBDA {
    constexpr int kTurn = turn;
    if (block < pass.blocks) {
      amx::load<4 + kTurn % 2>(pass.runs + block * pass.tokens, sizeof(QuantizedInputs));
      amx::load<6 + kTurn % 2>(pass.band + block * kByteTile + QuantizedMatrix::kScaleBytes + 4 * pass.output,
                               4 * QuantizedMatrix::kSide);
      amx::zero<kTurn>();
      amx::add_int8_product<kTurn, 4 + kTurn % 2, 6 + kTurn % 2>();
      for (int64_t i = 0; i < pass.lines; ++i) {
        prefetch_line(pass.upcoming + block * pass.advance + i * kLineBytes);
      }
    }
    if (const int64_t done = block - 3; done >= 0 && done < pass.blocks) {
      const auto* stored = reinterpret_cast<const hwy::float16_t*>(pass.band + done * kByteTile);
      const Vec scales = load_upcast(stored + pass.output, kLanes);
      const QuantizedInputs* runs = pass.runs + done * pass.tokens;
      SSMRT_UNROLL
      for (int t = 0; t < kAmxTokens; ++t) {
        const Vec product = hn::ConvertTo(kTag, hn::Load(kWords, products[(kTurn + 1) % 4] + t * kLanes));
        totals[t] = hn::MulAdd(hn::Mul(product, splat(runs[t].scale)), scales, totals[t]);
      }
    }
    if (block >= 2 && block - 2 < pass.blocks) amx::store<(kTurn + 2) % 4>(products[(kTurn + 2) % 4], kLineBytes);
  };
  for (int64_t block = 0; block < pass.blocks + 3; block += 4) {
    step(std::integral_constant<int, 0>(), block);
    step(std::integral_constant<int, 1>(), block + 1);
    step(std::integral_constant<int, 2>(), block + 2);
    step(std::integral_constant<int, 3>(), block + 3);
  }
  SSMRT_UNROLL
  for (int t = 0; t < kAmxTokens; ++t) store(totals[t], sums + t * QuantizedMatrix::kSide + pass.output);
}

// Rewrites a band of 4-bit tiles as 8-bit ones.
void unpack_nibbles(const QuantizedMatrix& matrix, int64_t band, uint8_t* to) {
  constexpr hn::Repartition<uint8_t, Tag> kByteTag;
  constexpr int64_t kHalf = (kByteTile - QuantizedMatrix::kScaleBytes) / 2;
  const auto offset = hn::Set(kByteTag, 8);
  for (int64_t block = 0; block < matrix.blocks; ++block, to += kByteTile) {
    const uint8_t* from = matrix.tile(band, block);
    std::copy_n(from, QuantizedMatrix::kScaleBytes, to);
    for (int64_t at = QuantizedMatrix::kScaleBytes; at < matrix.tile_bytes(); at += kLineBytes) {
      const auto bytes = hn::LoadU(kByteTag, from + at);
      hn::StoreU(hn::Sub(hn::And(bytes, hn::Set(kByteTag, 15)), offset), kByteTag, to + at);
      hn::StoreU(hn::Sub(hn::ShiftRight<4>(bytes), offset), kByteTag, to + at + kHalf);
    }
  }
}

}  // namespace

void QuantizedGemm::multiply_on_amx(int64_t band, float* sums) const {
  const Buffer unpacked(weight_.bits == 4 ? weight_.blocks * kByteTile / sizeof(float) : 0);
  auto* const bytes = reinterpret_cast<uint8_t*>(unpacked.data());
  if (bytes) unpack_nibbles(weight_, band, bytes);
  const int64_t size = weight_.tile_bytes();
  const int64_t share = ceil_div(size / kLineBytes, 2 * ceil_div(tokens_, kAmxTokens));
  const auto next = reinterpret_cast<uintptr_t>(weight_.tile(band + 1, 0));
  const amx::Registers registers(kByteShapes);
  int64_t fetched = 0;
  for (int64_t t = 0; t < tokens_; t += kAmxTokens) {
    for (int64_t output = 0; output < QuantizedMatrix::kSide; output += kLanes) {
      const int64_t lines = std::min(share, size / kLineBytes - fetched);
      run_amx_pass({bytes ? bytes : weight_.tile(band, 0), weight_.blocks, output, &runs_[t], tokens_,
                    next + fetched * kLineBytes, lines, size},
                   sums + t * QuantizedMatrix::kSide);
      fetched += lines;
    }
  }
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
