// Products of activations, rounded to 8 bits, with a quantised matrix as it is stored.
#pragma once

#include <memory>

#include "cpu/simd.h"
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

  // Adds one tile's share to `sums`, (tokens, 32). Going through a band's blocks in order, and then
  // on to the next band, reads the weights as one stream.
  void add(int64_t band, int64_t block, float* sums) const {
    add_tile_(weight_.tile(band, block), &runs_[block * tokens_], tokens_, sums);
  }

 private:
  Tiles weight_;
  int64_t tokens_;
  int32_t weight_offset_;
  void (*add_tile_)(const uint8_t* tile, const RoundedRun* runs, int64_t tokens, float* sums);
  std::unique_ptr<RoundedRun[]> runs_;  // (blocks, tokens)
};

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
