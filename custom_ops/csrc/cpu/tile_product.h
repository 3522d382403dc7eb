// Products of activations, rounded to 8 bits, with a quantised matrix as it is stored.
#pragma once

#include <memory>

#include "cpu/simd.h"
#include "cpu/tasks.h"
#include "ops/tiles.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

// The instructions that multiply bytes. Both give the same integers.
enum class ByteProduct {
  kDot,    // VNNI or Arm's dot product; see has_byte_dot_product()
  kPairs,  // through 16-bit sums of pairs, which every processor has
};

// One token's inputs to one tile.
struct RoundedRun {
  int8_t integers[Tiles::kSide];
  int32_t start;  // of the integer sum
  float scale, shift;
};

class TileProduct {
 public:
  TileProduct(const Tiles& weight, int64_t tokens, ByteProduct product);

  // Takes one token's `count` inputs; the rest of the last tile is zeros.
  void round(int64_t token, const float* inputs, int64_t count) const;

  // Calls finish(band, sums) with the (tokens, 32) products of each of `bands`, in any order, and
  // before that meanwhile(band, block) for each of its tiles.
  template <class Meanwhile, class Finish>
  void multiply(Range bands, const Meanwhile& meanwhile, const Finish& finish) const {
    // A core reads four streams about 15% faster than one. That matters when memory is the bound,
    // and otherwise one stream leaves the cache to the sums.
    const int64_t streams = tokens_ <= 8 ? 4 : 1, length = ceil_div(bands.size(), streams);
    const int64_t size = tokens_ * Tiles::kSide;
    const Buffer sums(streams * size);
    for (int64_t first = bands.begin; first < bands.begin + length; ++first) {
      fill(sums.data(), streams * size, 0.0f);
      for (int64_t block = 0; block < weight_.blocks; ++block) {
        float* sum = sums.data();
        for (int64_t band = first; band < bands.end; band += length, sum += size) {
          if (streams == 1) prefetch_after(weight_.tile(band, block));
          meanwhile(band, block);
          add_tile_(weight_.tile(band, block), &runs_[block * tokens_], tokens_, sum);
        }
      }
      float* sum = sums.data();
      for (int64_t band = first; band < bands.end; band += length, sum += size) finish(band, sum);
    }
  }

 private:
  void prefetch_after(const uint8_t* tile) const;

  Tiles weight_;
  int64_t tokens_;
  int32_t weight_offset_;
  void (*add_tile_)(const uint8_t* tile, const RoundedRun* runs, int64_t tokens, float* sums);
  std::unique_ptr<RoundedRun[]> runs_;  // (blocks, tokens)
};

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
