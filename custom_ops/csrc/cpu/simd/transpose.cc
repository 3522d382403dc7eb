#include "cpu/simd/transpose.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

// Each perfect shuffle rotates the bits of an element's index by one; log2(lanes) of them swap the
// row's bits with the column's.
HWY_INLINE void transpose_square(Vec (&square)[kLanes]) {
  SSMRT_UNROLL
  for (int round = 1; round < kLanes; round *= 2) {
    Vec shuffled[kLanes];
    SSMRT_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      shuffled[2 * i] = hn::InterleaveWholeLower(kTag, square[i], square[i + kLanes / 2]);
      shuffled[2 * i + 1] = hn::InterleaveWholeUpper(kTag, square[i], square[i + kLanes / 2]);
    }
    SSMRT_UNROLL
    for (int i = 0; i < kLanes; ++i) square[i] = shuffled[i];
  }
}

HWY_NOINLINE void transpose_whole(const float* from, int64_t from_pitch, float* to,
                                  int64_t to_pitch) {
  Vec square[kLanes];
  SSMRT_UNROLL
  for (int i = 0; i < kLanes; ++i) square[i] = load(from + i * from_pitch);
  transpose_square(square);
  SSMRT_UNROLL
  for (int i = 0; i < kLanes; ++i) store(square[i], to + i * to_pitch);
}

// Part of a square. Each row of `to` gets `written` elements: the `rows`, then zeros.
void transpose_edge(const float* from, int64_t from_pitch, int64_t rows, int64_t columns, float* to,
                    int64_t to_pitch, int64_t written) {
  HWY_ALIGN float square[kLanes * kLanes];
  for (int64_t r = 0; r < kLanes; ++r) {
    store(r < rows ? load(from + r * from_pitch, columns) : zeros(), square + r * kLanes);
  }
  transpose_whole(square, kLanes, square, kLanes);
  for (int64_t c = 0; c < columns; ++c)
    store(load(square + c * kLanes), to + c * to_pitch, written);
}

void transpose_squares(const float* from, int64_t from_pitch, int64_t rows, int64_t columns,
                       float* to, int64_t to_pitch, int64_t written) {
  for (int64_t r = 0; r < rows; r += kLanes) {
    for (int64_t c = 0; c < columns; c += kLanes) {
      const float* source = from + r * from_pitch + c;
      float* target = to + c * to_pitch + r;
      if (r + kLanes <= rows && c + kLanes <= columns) {
        transpose_whole(source, from_pitch, target, to_pitch);
      } else {
        transpose_edge(source, from_pitch, rows - r, std::min(kLanes, columns - c), target,
                       to_pitch, written - r);
      }
    }
  }
}

}  // namespace

void transpose(const float* from, int64_t from_pitch, int64_t rows, int64_t columns, float* to,
               int64_t to_pitch) {
  transpose_squares(from, from_pitch, rows, columns, to, to_pitch, rows);
}

void transpose_padded(const float* from, int64_t from_pitch, int64_t rows, int64_t columns,
                      float* to, int64_t to_pitch) {
  transpose_squares(from, from_pitch, rows, columns, to, to_pitch, padded(rows));
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
