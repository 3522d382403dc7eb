// A depthwise layer runs on the kernels of the op DepthwiseConv. They need dense tensors and know
// only some functions, so an elementwise kernel before or after them does whatever else is asked.
#include "cuda/conv/depthwise_conv.h"
#include "cuda/module/conv/candidates.h"
#include "cuda/module/kernels.h"
#include "ops/module/elementwise.h"

namespace ssmrt::cuda::conv {
namespace {

std::optional<Activation> as_activation(Function function) {
  constexpr std::pair<Function, Activation> kSame[] = {
      {Function::kNone, Activation::kNone},   {Function::kRelu, Activation::kRelu},
      {Function::kRelu2, Activation::kRelu2}, {Function::kRelu6, Activation::kRelu6},
      {Function::kSilu, Activation::kSilu},   {Function::kHardSwish, Activation::kHardSwish},
      {Function::kGelu, Activation::kGelu}};
  for (const auto& [known, activation] : kSame) {
    if (known == function) return activation;
  }
  return std::nullopt;
}

struct Images {
  int64_t batch, rows, columns, channels;

  bool are_dense(const Strided& tensor) const {
    return (channels == 1 || tensor.strides[3] == 1) &&
           (batch * rows * columns == 1 || pixel_stride(tensor, batch, rows, columns) == channels);
  }

  Strided allocate(DType type, const Context& context) const {
    const int64_t row = columns * channels;
    return {context.scratch<char>(batch * rows * row * size_of(type)),
            type,
            {rows * row, row, channels, 1}};
  }

  // y = function(x), combined with `other` if that is present.
  void map(const Strided& x, Function function, Opcode combine, const Strided& other,
           const Strided& y, const Context& context) const {
    Elementwise op{4, {batch, rows, columns, channels}, false, 1, 0, {x}, y, {}};
    if (function != Function::kNone) {
      op.instructions[op.instruction_count++] = {Opcode::kFunction, Instruction::kConstant, false,
                                                 0, function};
    }
    if (other.data) {
      op.inputs[op.input_count++] = other;
      op.instructions[op.instruction_count++] = {combine, 1};
    }
    run(op, context);
  }
};

DepthwiseConv::Axis as_axis(const Window& window) {
  return {window.input, window.output, window.taps, window.stride, window.dilation, window.pad};
}

}  // namespace

void run_depthwise(const Conv& conv, const Context& context) {
  const Filter& filter = conv.filter;
  const Images inputs{conv.batch, filter.rows.input, filter.columns.input, filter.inputs};
  const Images outputs{conv.batch, filter.rows.output, filter.columns.output, filter.outputs};
  Strided x = conv.x;
  if (x.type != filter.type || !inputs.are_dense(x) || conv.input_scale.data) {
    const Strided& scale = conv.input_scale;
    x = inputs.allocate(filter.type, context);
    inputs.map(conv.x, Function::kNone, Opcode::kMultiply,
               {scale.data, scale.type, {scale.strides[0], 0, 0, scale.strides[1]}}, x, context);
  }
  const std::optional<Activation> activation = as_activation(conv.function);
  const bool finishes = activation && !conv.residual.data && outputs.are_dense(conv.y);
  const Strided y = finishes ? conv.y : outputs.allocate(filter.type, context);
  run_tuned(DepthwiseConv{filter.type, conv.batch, filter.inputs, filter.outputs / filter.inputs,
                          as_axis(filter.rows), as_axis(filter.columns), x.data,
                          static_cast<const float*>(conv.packed), conv.bias, y.data,
                          activation.value_or(Activation::kNone), true},
            context);
  if (finishes) return;
  outputs.map(y, activation ? Function::kNone : conv.function, Opcode::kAdd, conv.residual, conv.y,
              context);
}

}  // namespace ssmrt::cuda::conv
