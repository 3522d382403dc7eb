// Candidates that are built around kernels from elsewhere: those of the op DepthwiseConv, and
// cuBLASLt. Other kernels before or after them do whatever else the layer asks for.
#include "cuda/conv/depthwise_conv.h"
#include "cuda/gemm/cublaslt.h"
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

  // y = function(x + bias), combined with `other`. The bias and `other` are optional.
  void map(const Strided& x, const float* bias, Function function, Opcode combine,
           const Strided& other, const Strided& y, const Context& context) const {
    Elementwise op{4, {batch, rows, columns, channels}, false, 1, 0, {x}, y, {}};
    const auto with_input = [&](Opcode opcode, const Strided& input) {
      if (!input.data) return;
      op.instructions[op.instruction_count++] = {opcode, static_cast<int8_t>(op.input_count)};
      op.inputs[op.input_count++] = input;
    };
    with_input(Opcode::kAdd, {const_cast<float*>(bias), DType::kFloat32, {0, 0, 0, 1}});
    if (function != Function::kNone) {
      op.instructions[op.instruction_count++] = {Opcode::kFunction, Instruction::kConstant, false,
                                                 0, function};
    }
    with_input(combine, other);
    run(op, context);
  }
};

DepthwiseConv::Axis as_axis(const Window& window) {
  return {window.input, window.output, window.taps, window.stride, window.dilation, window.pad};
}

}  // namespace

Conv copy_input(const Conv& conv, const Context& context) {
  const Filter& filter = conv.filter;
  const Images inputs{conv.batch, filter.rows.input, filter.columns.input, filter.inputs};
  const Strided& scale = conv.input_scale;
  Conv result = conv;
  result.x = inputs.allocate(filter.type, context);
  result.input_scale = {};
  inputs.map(conv.x, nullptr, Function::kNone, Opcode::kMultiply,
             {scale.data, scale.type, {scale.strides[0], 0, 0, scale.strides[1]}}, result.x,
             context);
  return result;
}

Conv normalize_input(const Conv& conv, const Context& context) {
  const Filter& filter = conv.filter;
  const Images inputs{conv.batch, filter.rows.input, filter.columns.input, filter.inputs};
  Conv result = conv;
  result.x = inputs.allocate(filter.type, context);
  result.input_norm = {};
  run(conv.input_norm.of(pixels_of(conv), filter.inputs,
                         {conv.x.data, filter.type, *matrix_stride(conv)},
                         {result.x.data, filter.type, filter.inputs}),
      context);
  return result;
}

void run_depthwise_op(const Conv& conv, const Context& context) {
  const Filter& filter = conv.filter;
  const Images inputs{conv.batch, filter.rows.input, filter.columns.input, filter.inputs};
  const Images outputs{conv.batch, filter.rows.output, filter.columns.output, filter.outputs};
  const bool is_ready =
      conv.x.type == filter.type && inputs.are_dense(conv.x) && !conv.input_scale.data;
  const Strided x = is_ready ? conv.x : copy_input(conv, context).x;
  const std::optional<Activation> activation = as_activation(conv.function);
  const bool finishes = activation && !conv.residual.data && outputs.are_dense(conv.y);
  const Strided y = finishes ? conv.y : outputs.allocate(filter.type, context);
  const float* weight = static_cast<const float*>(conv.packed) + filter.outputs * taps_of(filter);
  Untuned heuristic;
  run(DepthwiseConv{filter.type, conv.batch, filter.inputs, filter.outputs / filter.inputs,
                    as_axis(filter.rows), as_axis(filter.columns), x.data, weight, conv.bias,
                    y.data, activation.value_or(Activation::kNone), true},
      heuristic, context);
  if (finishes) return;
  outputs.map(y, nullptr, activation ? Function::kNone : conv.function, Opcode::kAdd, conv.residual,
              conv.y, context);
}

std::optional<Declined> cublaslt_declines(const Conv& conv, const Context& context) {
  const Filter& filter = conv.filter;
  if (filter.groups > 1 || conv.input_scale.data) return Declined::kOption;
  if (matrix_stride(conv) < filter.inputs) return Declined::kShape;
  if (!context.cublaslt) return Declined::kLibrary;
  return std::nullopt;
}

void run_cublaslt(const Conv& conv, const Context& context) {
  const Filter& filter = conv.filter;
  const Images outputs{conv.batch, filter.rows.output, filter.columns.output, filter.outputs};
  Gemm gemm{};
  gemm.m = pixels_of(conv);
  gemm.n = filter.outputs;
  gemm.k = filter.inputs;
  gemm.x = {conv.x.data, filter.type, *matrix_stride(conv)};
  gemm.projection.weight = conv.packed;
  if (conv.input_norm.is_present)
    gemm.x = {normalize_input(conv, context).x.data, filter.type, gemm.k};
  const bool finishes = !conv.bias && conv.function == Function::kNone && !conv.residual.data &&
                        outputs.are_dense(conv.y);
  const Strided y = finishes ? conv.y : outputs.allocate(filter.type, context);
  gemm.y = {y.data, y.type, gemm.n};
  // For the rare layout that it refuses, the general kernel stands in.
  if (!context.cublaslt->matmul(gemm, context.stream())) {
    return run_implicit_gemm(conv, BlockTile::k128x64, context);
  }
  if (!finishes)
    outputs.map(y, conv.bias, conv.function, Opcode::kAdd, conv.residual, conv.y, context);
}

}  // namespace ssmrt::cuda::conv
