// A 1-D or 2-D depthwise convolution. The definition is the reference in depthwise_conv.py.
#pragma once

#include "core/arguments.h"

namespace ssmrt {

struct DepthwiseConv {
  static const Schema& schema();
  static DepthwiseConv bind(Binder& in);
  Bucket bucket() const;

  // Output o reads inputs o * stride - pad + tap * dilation, and zeros outside [0, input).
  struct Axis {
    int64_t input, output, taps, stride, dilation, pad;
  };

  DType type;
  int64_t batch, channels, multiplier;
  Axis rows, columns;   // a 1-D convolution has one row
  const void* x;        // (batch, channels, rows, columns), or with the channels last
  const float* weight;  // (channels * multiplier, rows.taps, columns.taps)
  const float* bias;    // optional: (channels * multiplier)
  void* y;              // laid out like x
  Activation activation;
  bool channels_last;
};

}  // namespace ssmrt
