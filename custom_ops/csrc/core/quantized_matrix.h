// A quantised matrix, in the layout that core/quant_layout.py defines. It is stored in tiles of 32
// x 32 weights with their scales. A band is a row of tiles, which covers 32 outputs.
#pragma once

#include "core/arguments.h"

namespace ssmrt {

struct QuantizedMatrix {
  static constexpr int64_t kSide = 32;
  static constexpr int64_t kScaleBytes = 2 * kSide;

  // Checks that the input `name` holds a stack of `matrices` matrices of (outputs, inputs). If
  // `matrices` is 0, it is a single matrix without the stack's axis.
  static QuantizedMatrix bind(const Binder& in, const char* name, int64_t matrices, int64_t outputs,
                              int64_t inputs);

  // The sizes for a matrix of (outputs, inputs), with no data.
  static QuantizedMatrix of(int64_t outputs, int64_t inputs, int bits) {
    return {nullptr, (outputs + kSide - 1) / kSide, (inputs + kSide - 1) / kSide, bits};
  }

  const uint8_t* data;
  int64_t bands;   // tiles along the outputs of one matrix
  int64_t blocks;  // tiles along its inputs
  int bits;        // 4 or 8

  SSMRT_INLINE int64_t tile_bytes() const { return kScaleBytes + kSide * kSide * bits / 8; }
  // In a stack of matrices, matrix m starts at band m * bands.
  SSMRT_INLINE const uint8_t* tile(int64_t band, int64_t block) const {
    return data + (band * blocks + block) * tile_bytes();
  }
};

}  // namespace ssmrt
