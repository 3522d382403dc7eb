// Products of activations, rounded to 8 bits, with a quantised matrix as it is stored.
#pragma once

#include <memory>

#include "core/quantized_matrix.h"
#include "cpu/simd/simd.h"
#include "cpu/tasks.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

// The instructions that multiply bytes. Both give the same integers.
enum class ByteProduct {
  kDot,    // VNNI or Arm's dot product; see has_byte_dot_product()
  kPairs,  // through 16-bit sums of pairs, which every processor has
};

// One token's inputs to one tile.
struct RoundedRun {
  int8_t integers[QuantizedMatrix::kSide];
  int32_t start;  // of the integer sum
  float scale, shift;
};

class TileProduct {
 public:
  TileProduct(const QuantizedMatrix& weight, int64_t tokens, ByteProduct product);

  // Takes one token's `count` inputs; the rest of the last tile is zeros.
  void round(int64_t token, const float* inputs, int64_t count) const;

  // A core reads four streams up to 40% faster than one. That matters while memory is the bound,
  // which is up to kFewTokens; with more, one stream leaves the cache to the sums.
  static constexpr int64_t kStreams = 4, kFewTokens = 8;

  // Calls finish(band, sums) with the (tokens, 32) products of each of `bands`, in any order, and
  // before that meanwhile(band, block) for each of its tiles, unless the tokens are few.
  template <class Meanwhile, class Finish>
  void multiply(Range bands, const Meanwhile& meanwhile, const Finish& finish) const {
    if (tokens_ <= kFewTokens) {
      const int64_t apart = ceil_div(bands.size(), kStreams);
      for (int64_t i = 0; i < apart; ++i) multiply_few({bands.begin + i, bands.end}, apart, finish);
      return;
    }
    const Buffer sums(tokens_ * QuantizedMatrix::kSide);
    for (int64_t band = bands.begin; band < bands.end; ++band) {
      fill(sums.data(), tokens_ * QuantizedMatrix::kSide, 0.0f);
      for (int64_t block = 0; block < weight_.blocks; ++block) {
        prefetch_after(weight_.tile(band, block));
        meanwhile(band, block);
        add_tile_(weight_.tile(band, block), &runs_[block * tokens_], tokens_, sums.data());
      }
      finish(band, sums.data());
    }
  }

  // The same for few tokens and the first of `bands`, with those a multiple of `apart` after it:
  // at most kStreams in all.
  template <class Finish>
  void multiply_few(Range bands, int64_t apart, const Finish& finish) const {
    HWY_ALIGN float sums[kStreams][kFewTokens * QuantizedMatrix::kSide];
    const int64_t count = ceil_div(bands.size(), apart), size = weight_.tile_bytes();
    const int64_t stride = apart * weight_.blocks * size;
    for (int64_t i = 0; i < count; ++i) fill(sums[i], tokens_ * QuantizedMatrix::kSide, 0.0f);
    const uint8_t* tile = weight_.tile(bands.begin, 0);
    for (int64_t block = 0; block < weight_.blocks; ++block, tile += size) {
      const RoundedRun* runs = &runs_[block * tokens_];
      for (int64_t i = 0; i < count; ++i) {
        const uint8_t* own = tile + i * stride;
        for (int64_t at = 0; at < size; at += kLineBytes) prefetch_stream(own + at);
        add_tile_(own, runs, tokens_, sums[i]);
      }
    }
    for (int64_t i = 0; i < count; ++i) finish(bands.begin + i * apart, sums[i]);
  }

 private:
  void prefetch_after(const uint8_t* tile) const;

  QuantizedMatrix weight_;
  int64_t tokens_;
  int32_t weight_offset_;
  void (*add_tile_)(const uint8_t* tile, const RoundedRun* runs, int64_t tokens, float* sums);
  std::unique_ptr<RoundedRun[]> runs_;  // (blocks, tokens)
};

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
