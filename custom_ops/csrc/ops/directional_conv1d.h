// Causal convolutions of the same tokens in several orders. The definition is the reference in
// directional_conv1d.py.
#pragma once

#include "ops/directions.h"

namespace ssmrt {

struct DirectionalConv1d {
  static const Schema& schema();
  static DirectionalConv1d bind(Binder& in);
  Bucket bucket() const;

  DType type;
  Sequences sequences;  // dense
  Directions directions;
  int64_t count;  // of the directions
  int64_t channels, width;
  Rows x;               // (channels)
  const float* weight;  // (count, channels, width)
  const float* bias;    // optional: (count, channels)
  void* y;              // (tokens, count, channels)
  bool silu;
};

}  // namespace ssmrt
