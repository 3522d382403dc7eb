// The GEMM microkernel for constant weights, and the layout in which it reads them.
#pragma once

#include "cpu/simd/simd.h"
#include "cpu/tasks.h"
#include "ops/pointwise.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

// The sums that stay in registers.
inline constexpr int64_t kTileRows = 6, kTileVectors = kRegisters == 32 ? 4 : 2;
inline constexpr int64_t kTileColumns = kTileVectors * kLanes;

// A (depth, columns) matrix as panels of nearly equal width. Each is (depth, its whole vectors).
struct Panels {
  Panels(int64_t depth, int64_t columns)
      : depth(depth),
        columns(columns),
        vectors{ceil_div(columns, kLanes), ceil_div(columns, kTileColumns)} {}

  int64_t count() const { return vectors.parts; }
  int64_t floats() const { return depth * padded(columns); }
  Range columns_of(int64_t panel) const { return vectors[panel].scaled(kLanes, columns); }
  // Where row `k` of the panel with these columns starts.
  int64_t offset(Range panel, int64_t k) const {
    return panel.begin * depth + k * padded(panel.size());
  }

  // `weights` is (columns, depth), and `to` holds zeros.
  void pack(const float* weights, float* to) const;

  int64_t depth, columns;
  Split vectors;
};

constexpr bool is_applied_in_registers(Function function) {
  return function == Function::kNone || function == Function::kRelu ||
         function == Function::kRelu6 || function == Function::kHardSwish;
}

// out = function(start + a b) + residual. Exactly `columns` of each row are read and written.
struct TileProduct {
  // Spreads the prefetching of another part of a panel, `width` floats wide, over `rows` rows.
  void prefetch(const float* next, int64_t width, int64_t rows) {
    ahead = reinterpret_cast<uintptr_t>(next);
    ahead_step = std::min(kLineBytes, ceil_div(width * sizeof(float), ceil_div(rows, kTileRows)));
  }

  Matrix a;
  const float* b;  // part of a panel
  int64_t depth, columns;
  Matrix start, residual;  // both optional; a bias has pitch 0
  Function function;
  float* out;
  int64_t out_pitch;
  // With each step along the depth, one address of this sequence is prefetched into the L2 cache.
  uintptr_t ahead, ahead_step;
  bool prefetches_a;  // the next tile's rows of it
};

// The height of the next tile. The last two share their rows, as a low tile is bound by latency.
constexpr int64_t tile_height(int64_t rows_left) {
  return rows_left <= kTileRows ? rows_left : std::min(kTileRows, (rows_left + 1) / 2);
}

// Computes the first `rows`, and advances `product` past them.
void multiply_tiles(TileProduct& product, int64_t rows);

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
