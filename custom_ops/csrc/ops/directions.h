// The orders in which the directional ops meet a sequence or a grid of tokens.
#pragma once

#include "core/arguments.h"

namespace ssmrt {

class Shape;

// One direction's way through the tokens of one sequence. It goes in lines of `line` tokens that
// lie `step` apart, and moves by a further `jump` after each line.
struct Walk {
  int64_t first, step, line, jump;

  SSMRT_INLINE int64_t token(int64_t position) const {
    return first + position * step + (position >= line ? position / line * jump : 0);
  }
};

struct Directions {
  static constexpr int kMost = 8;
  // An order is a sum of these.
  static constexpr int kByColumns = 1, kReversed = 2, kMirrored = 4;

  // Reads the attribute `orders`. `tokens` is (batch, length) or (batch, rows, columns).
  static Directions bind(const Binder& in, const Shape& tokens);
  // The token axes of the input x, and the sequences that they make.
  static Shape token_axes(const Binder& in);
  static Sequences sequences(const Shape& tokens);

  // Every direction goes forward, or every one backward, however many there are.
  static Directions all(bool reversed) { return {1, 0, reversed ? 0x11111111u * kReversed : 0}; }

  SSMRT_INLINE int order(int64_t direction) const { return orders >> direction % kMost * 4 & 7; }

  // For the sequence of `length` tokens from `begin`.
  SSMRT_INLINE Walk walk(int64_t direction, int64_t begin, int64_t length) const {
    const int64_t width = rows == 1 ? length : columns;
    const bool up = order(direction) & kReversed, left = up != bool(order(direction) & kMirrored);
    const int64_t first = begin + (up ? length - width : 0) + (left ? width - 1 : 0);
    const int64_t across = left ? -1 : 1, down = up ? -width : width;
    if (order(direction) & kByColumns) return {first, down, rows, across - rows * down};
    return {first, across, width, down - width * across};
  }

  int64_t rows, columns;  // a sequence is one row, as long as the sequence itself
  uint32_t orders;        // four bits for each direction
};

}  // namespace ssmrt
