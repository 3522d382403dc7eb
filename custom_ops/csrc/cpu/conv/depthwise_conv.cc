// Chooses among the depthwise kernels, and holds the direct one, which takes any problem.
#include "cpu/conv/depthwise_tilings.h"
#include "cpu/simd/activation.h"
#include "cpu/simd/convert.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

// The output at `index` in memory, one tap at a time.
float convolve_element(const DepthwiseConv& op, int64_t index) {
  const int64_t filters = op.channels * op.multiplier, pixels = op.rows.output * op.columns.output;
  const int64_t image = index / (filters * pixels);
  const int64_t filter = op.channels_last ? index % filters : index / pixels % filters;
  const int64_t pixel = op.channels_last ? index / filters % pixels : index % pixels;
  const int64_t area = op.rows.input * op.columns.input, channel = filter / op.multiplier;
  const Input x(op.type, op.x, op.channels_last ? op.channels : 1);
  const int64_t plane = image * op.channels * area + (op.channels_last ? channel : channel * area);
  const int64_t top = pixel / op.columns.output * op.rows.stride - op.rows.pad;
  const int64_t left = pixel % op.columns.output * op.columns.stride - op.columns.pad;

  HWY_ALIGN float element[kLanes];
  float sum = op.bias ? op.bias[filter] : 0.0f;
  for (int64_t i = 0; i < op.rows.taps; ++i) {
    const int64_t row = top + i * op.rows.dilation;
    for (int64_t j = 0; row >= 0 && row < op.rows.input && j < op.columns.taps; ++j) {
      const int64_t column = left + j * op.columns.dilation;
      if (column < 0 || column >= op.columns.input) continue;
      sum += op.weight[(filter * op.rows.taps + i) * op.columns.taps + j] *
             *x.view(row * op.columns.input + column, plane, 1, element);
    }
  }
  return sum;
}

void convolve_directly(const DepthwiseConv& op, const Context& context) {
  const int64_t outputs = output_count(op);
  constexpr int64_t kBlock = 1024;
  parallel_for(context, threads_for(op, context), ceil_div(outputs, kBlock), [&](int64_t task) {
    const Range block = Range{task, task + 1}.scaled(kBlock, outputs);
    float values[kBlock];
    for (int64_t i = 0; i < block.size(); ++i) values[i] = convolve_element(op, block.begin + i);
    activate(op.activation, values, 0, 1, block.size());
    Output(op.type, op.y, 0).write(0, block.begin, block.size(), values);
  });
}

}  // namespace

void depthwise_conv(const DepthwiseConv& op, const Context& context) {
  static constexpr Candidate<DepthwiseConv, Context> kCandidates[] = {
      {"across_channels", convolve_across_channels, across_channels_declines},
      {"across_space", convolve_across_space, across_space_declines},
      {"direct", convolve_directly},
  };
  run_best(kCandidates, op, context);
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
