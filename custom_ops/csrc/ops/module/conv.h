// A convolution on constant weights, with channels last. A linear layer is the case of one image
// with one row, a column for each token, and one tap. Kernels accumulate in fp32.
#pragma once

#include "ops/module/layer_norm.h"
#include "ops/module/strided.h"
#include "ops/pointwise.h"

namespace ssmrt {

// The weights before a device packs them, in host memory. A layer is packed once, for all sizes.
struct Filter {
  DType type;                       // of the activations
  int64_t groups, inputs, outputs;  // channels over all groups; depthwise if groups == inputs
  Window rows, columns;             // without their input and output sizes
  const float* weight;              // (outputs, rows.taps, columns.taps, inputs / groups)
  bool
      is_quantized;  // the file holds int8, so a kernel may round weights and activations to 8 bits
};

// A layer norm over each pixel's channels, whose weight and bias are folded into the filter after
// it. If it subtracts the mean, each output's weights sum to zero, so a kernel need only scale.
struct Standardization {
  bool is_present = false, subtracts_mean = false;
  float eps = 0;

  // The same as a kernel of its own.
  LayerNorm of(int64_t rows, int64_t width, const Operand& x, const Operand& y) const {
    return {rows, width, x, y, {}, {}, {}, nullptr, nullptr, eps, subtracts_mean, {}, {}};
  }
};

// y = function(convolve(x * input_scale) + bias) + residual. Batch norms and layer scales are
// already folded into the weights.
struct Conv {
  Filter filter;       // without its weight, and with all sizes
  const void* packed;  // what `pack` gave, on the device
  int64_t batch;
  Strided x;  // (batch, rows, columns, inputs); only a graph's input has other layouts
  Strided y,
      residual;  // (batch, rows, columns, outputs) with contiguous channels; optional residual
  Strided input_scale;  // optional: (batch, inputs), the gate of squeeze-and-excite
  const float* bias;    // optional: (outputs)
  Function function;

  // Optional. It reads y, and a kernel may fuse it. It points into host memory.
  const LayerNorm* norm = nullptr;
  bool only_norm_reads_y = false;  // so a kernel that fuses the norm need not store y

  // Of x. Only a GPU takes it, for a pointwise filter of 16 bits with one group, a multiple of
  // eight inputs and no input scale.
  Standardization input_norm = {};
};

}  // namespace ssmrt
