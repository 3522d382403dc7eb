// The general depthwise kernel: a thread sums one output straight from global memory.
#pragma once

#include "cuda/arch/activation.cuh"
#include "ops/depthwise_conv.h"

namespace ssmrt::cuda::depthwise {

// `Index` is 32 bits wide where the sizes allow, since dividing is most of the work.
template <class T, class Index>
__global__ void __launch_bounds__(256)
    depthwise_conv_direct(const DepthwiseConv op, Index outputs) {
  const DepthwiseConv::Axis &rows = op.rows, &columns = op.columns;
  const Index index = static_cast<Index>(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= outputs) return;
  Index image = index;
  const auto divmod = [&](Index size) {
    const Index coordinate = image % size;
    image /= size;
    return coordinate;
  };
  const Index planes = op.channels * op.multiplier;
  Index plane = op.channels_last ? divmod(planes) : 0;
  const int64_t left = divmod(columns.output) * columns.stride - columns.pad;
  const int64_t top = divmod(rows.output) * rows.stride - rows.pad;
  if (!op.channels_last) plane = divmod(planes);

  const int64_t area = rows.input * columns.input, step = op.channels_last ? op.channels : 1;
  const int64_t channel = plane / static_cast<Index>(op.multiplier);
  const T* x = static_cast<const T*>(op.x) + image * op.channels * area +
               (op.channels_last ? channel : channel * area);
  const float* weight = op.weight + plane * rows.taps * columns.taps;
  float sum[1] = {op.bias ? op.bias[plane] : 0.0f};
  for (int64_t i = 0; i < rows.taps; ++i, weight += columns.taps) {
    const int64_t row = top + i * rows.dilation;
    if (row < 0 || row >= rows.input) continue;
#pragma unroll 2
    for (int64_t j = 0; j < columns.taps; ++j) {
      const int64_t column = left + j * columns.dilation;
      if (column < 0 || column >= columns.input) continue;
      sum[0] = fmaf(weight[j], to_float(x[(row * columns.input + column) * step]), sum[0]);
    }
  }
  activate(op.activation, sum);
  static_cast<T*>(op.y)[index] = from_float<T>(sum[0]);
}

}  // namespace ssmrt::cuda::depthwise
