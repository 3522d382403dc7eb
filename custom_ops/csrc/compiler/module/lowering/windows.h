// What convolutions and pooling share: images with their channels last, and sliding windows.
#pragma once

#include "compiler/module/operators.h"

namespace ssmrt::module {

// Sizes and pads beyond this are refused, which keeps arithmetic on positions far from overflow.
inline constexpr int64_t kMostWindowSize = 1 << 30;

// (batch, channels, rows, columns) as (batch, rows, columns, channels). A signal has one row.
inline View as_image(const View& x, bool channels_last = false) {
  const View image = x.rank() == 3 ? x.with_axis(channels_last ? 1 : 2) : x;
  return channels_last ? image : image.permuted({0, 2, 3, 1});
}

inline View from_image(const View& image, int64_t rank, bool channels_last = false) {
  const View y = rank == 3 ? image.without_axis(1) : image;
  return channels_last ? y : y.permuted(rank == 3 ? Ints{0, 2, 1} : Ints{0, 3, 1, 2});
}

struct Padding {
  int64_t before = 0, after = 0;
};

// Along one of a node's `axes` axes of space, from pads or auto_pad. `window` lacks only its output
// and pad.
Padding padding_of(const Site& in, int64_t axis, int64_t axes, const Window& window);

// Completes a window. With `rounds_up`, a last position that reaches past the padding counts.
Window slide(Window window, Padding padding, bool rounds_up = false);

}  // namespace ssmrt::module
