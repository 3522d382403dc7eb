// A convolution's input as the left matrix of a GEMM (im2col): a row for each output pixel, holding
// the (row taps, column taps, channels) under it.
#pragma once

#include <vector>

#include "cpu/module/conv.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

class Patches {
 public:
  // Of these input channels, and only these columns of the matrix.
  Patches(const Conv& op, Range channels, Range depth);

  // Whether x itself is the matrix, as it is for most linear layers and 1x1 convolutions.
  static bool are_in_place(const Conv& op);

  // The rows of `pixels`. Unless they are in place they are copied to `scratch`, whose rows must
  // have a vector to spare.
  Matrix read(Range pixels, float* scratch, int64_t pitch) const;

 private:
  // Floats that are contiguous in x and in the matrix.
  struct Run {
    int64_t from, to, count;
    int64_t row, column;  // of the first, from the patch's corner
  };

  const Conv& op_;
  const float* x_;
  int64_t first_channel_;    // for the input scale, which only a filter of one tap has
  std::vector<Run> taps_;    // one for each tap
  std::vector<Run> merged_;  // neighbours in a row as one, for patches without side padding
};

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
