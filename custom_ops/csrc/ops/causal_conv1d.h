// A depthwise causal convolution. The definition is the reference in causal_conv1d.py.
#pragma once

#include "core/arguments.h"

namespace ssmrt {

struct CausalConv1d {
  static const Schema& schema();
  static CausalConv1d bind(Binder& in);
  Bucket bucket() const;

  DType type;
  Sequences sequences;
  int64_t channels, width;
  Rows x;               // (channels)
  const float* weight;  // (channels, width)
  const float* bias;    // optional: (channels)
  State state;          // (width - 1, channels)
  void* y;              // (tokens, channels)
  bool silu;
};

}  // namespace ssmrt
