// A single-threaded GEMM on quantised weights. It quantises the activations to 8 bits.
#pragma once

#include <memory>

#include "core/quantized_matrix.h"
#include "cpu/level.h"
#include "cpu/simd/simd.h"
#include "cpu/tasks.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

// The instructions that multiply bytes. All give the same integers.
enum class ByteProduct {
  kMatrix,  // Arm's i8mm; see has_byte_matrix_product()
  kDot,     // VNNI or Arm's dot product; see has_byte_dot_product()
  kPairs,   // through 16-bit sums of pairs, which every processor has
};

inline ByteProduct best_byte_product() {
  if (has_byte_matrix_product()) return ByteProduct::kMatrix;
  return has_byte_dot_product() ? ByteProduct::kDot : ByteProduct::kPairs;
}

// One token's quantised inputs to one tile.
struct QuantizedInputs {
  int8_t integers[QuantizedMatrix::kSide];
  int32_t start;  // the initial value of the integer sum
  float scale, shift;
};

class QuantizedGemm {
 public:
  QuantizedGemm(const QuantizedMatrix& weight, int64_t tokens, ByteProduct product);

  // Quantises one token's `count` inputs. The rest of the last tile is zeros.
  void round(int64_t token, const float* inputs, int64_t count) const;

  // A core reads four streams up to 40% faster than one. That matters while memory bandwidth is the
  // bound, which is up to kFewTokens. With more tokens, one stream leaves more cache for the sums.
  static constexpr int64_t kStreams = 4, kFewTokens = 8;

  // For each of `bands`, in any order, calls finish(band, sums) with its (tokens, 32) results.
  // Above kFewTokens it also calls meanwhile(band, block) for each tile, in which the caller can
  // prefetch.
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

  // multiply() for few tokens. It takes the first of `bands` and those a multiple of `apart` after
  // it, at most kStreams in all.
  template <class Finish>
  void multiply_few(Range bands, int64_t apart, const Finish& finish) const {
    HWY_ALIGN float sums[kStreams][kFewTokens * QuantizedMatrix::kSide];
    const int64_t count = ceil_div(bands.size(), apart), size = weight_.tile_bytes();
    const int64_t stride = apart * weight_.blocks * size;
    for (int64_t i = 0; i < count; ++i) fill(sums[i], tokens_ * QuantizedMatrix::kSide, 0.0f);
    const uint8_t* tile = weight_.tile(bands.begin, 0);
    for (int64_t block = 0; block < weight_.blocks; ++block, tile += size) {
      const QuantizedInputs* runs = &runs_[block * tokens_];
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
  void (*add_tile_)(const uint8_t* tile, const QuantizedInputs* runs, int64_t tokens, float* sums);
  std::unique_ptr<QuantizedInputs[]> runs_;  // (blocks, tokens)
};

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
