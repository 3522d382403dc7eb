#include "compiler/module/arguments.h"

namespace ssmrt::module {

void merge_axes(ElementwiseStep& step) {
  std::vector<View*> views{&step.y};
  for (View& input : step.inputs) views.push_back(&input);
  for (int64_t axis = 0; axis < step.y.rank(); ++axis) {
    if (step.y.strides[axis] >= 0) continue;
    for (View* view : views) *view = view->flipped(axis);
  }
  merge_axes(views);
}

ModuleKernel Arguments::of(const Step& step) {
  const auto bind_any = [&](const auto& known) -> ModuleKernel {
    using Kind = std::decay_t<decltype(known)>;
    if constexpr (std::is_same_v<Kind, OpStep> || std::is_same_v<Kind, std::monostate>) {
      throw std::logic_error("this step has no kernel of its own");
    } else if constexpr (std::is_same_v<Kind, ConvStep>) {
      ModuleKernel kernel{bind(known)};
      for (const ConvStep& producer : known.producers) kernel.producers.push_back(bind(producer));
      return kernel;
    } else {
      return {bind(known)};
    }
  };
  return std::visit(bind_any, step);
}

char* Arguments::address(const View& view) const {
  return view ? addresses_[view.buffer] + view.offset * bytes_of(view.type) : nullptr;
}

// An axis of size 1 gets the stride that it would have if it were dense, so that kernels see at a
// glance which axes they can join.
Strided Arguments::strided(const View& view) const {
  if (view.rank() > kMaxAxes) throw InvalidArgument("a tensor may have at most 8 axes");
  Strided tensor{address(view), view.type};
  int64_t dense = 1;
  for (int64_t axis = view.rank() - 1; axis >= 0; --axis) {
    tensor.strides[axis] = view.shape[axis] == 1 ? dense : view.strides[axis];
    dense = tensor.strides[axis] * view.shape[axis];
  }
  return tensor;
}

Operand Arguments::rows(const View& view) const {
  return {address(view), view.type, strided(view).strides[0]};
}

Elementwise Arguments::bind(const ElementwiseStep& step) const {
  Elementwise map{};
  map.y = strided(step.y);
  map.rank = static_cast<int>(step.y.rank());
  std::copy_n(step.y.shape.begin(), map.rank, map.sizes);
  map.is_integer = step.is_integer;
  for (const View& input : step.inputs) map.inputs[map.input_count++] = strided(input);
  for (const Instruction& next : step.instructions) {
    map.instructions[map.instruction_count++] = next;
  }
  return map;
}

LayerNorm Arguments::bind(const NormStep& step) const {
  LayerNorm norm{};
  norm.rows = step.x.shape[0];
  norm.width = step.x.shape[1];
  norm.x = rows(step.x);
  norm.y = rows(step.y);
  norm.residual = rows(step.residual);
  norm.sum = rows(step.sum);
  norm.gate = rows(step.gate);
  norm.weight = reinterpret_cast<const float*>(address(step.weight));
  norm.bias = reinterpret_cast<const float*>(address(step.bias));
  norm.eps = step.eps;
  norm.subtracts_mean = step.subtracts_mean;
  norm.function = step.function;
  norm.gate_function = step.gate_function;
  return norm;
}

Conv Arguments::bind(const ConvStep& step) {
  Conv conv{};
  conv.filter = step.layer->filter;
  conv.filter.rows = step.rows;
  conv.filter.columns = step.columns;
  conv.packed = step.layer->weights.get();
  conv.bias = static_cast<const float*>(step.layer->bias.get());
  conv.batch = step.x.shape[0];
  conv.x = strided(step.x);
  conv.y = strided(step.y);
  conv.residual = strided(step.residual);
  conv.input_scale = strided(step.input_scale);
  conv.function = step.function;
  conv.input_norm = step.layer->input_norm;
  if (step.norm) conv.norm = &(norm_ = bind(*step.norm));
  conv.only_norm_reads_y = step.only_norm_reads_y;
  return conv;
}

Reduce Arguments::bind(const ReduceStep& step) const {
  const Ints& sizes = step.x.shape;
  return {sizes[0],        sizes[1],       sizes[2],  strided(step.x),
          strided(step.y), step.reduction, step.scale};
}

Softmax Arguments::bind(const SoftmaxStep& step) const {
  const Ints& sizes = step.x.shape;
  return {sizes[0], sizes[1], sizes[2], strided(step.x), strided(step.y), step.is_log};
}

BatchedGemm Arguments::bind(const BatchedGemmStep& step) const {
  const Ints& sizes = step.y.shape;
  return {sizes[0],        sizes[1],        sizes[2],        sizes[3],  step.a.shape[3],
          strided(step.a), strided(step.b), strided(step.y), step.scale};
}

Pool Arguments::bind(const PoolStep& step) const {
  Pool pool = step.pool;
  pool.x = strided(step.x);
  pool.y = strided(step.y);
  return pool;
}

Gather Arguments::bind(const GatherStep& step) const {
  const Ints& sizes = step.x.shape;
  return {sizes[0],        sizes[1],
          sizes[2],        step.indices.shape[0],
          strided(step.x), strided(step.indices),
          strided(step.y), out_of_range_};
}

Interpolate Arguments::bind(const InterpolateStep& step) const {
  Interpolate op{};
  op.outer = step.x.shape[0];
  op.length = step.x.shape[1];
  op.inner = step.x.shape[2];
  op.count = step.indices.shape[0];
  op.taps = step.indices.shape[1];
  op.x = strided(step.x);
  op.y = strided(step.y);
  op.indices = reinterpret_cast<const int32_t*>(address(step.indices));
  op.weights = reinterpret_cast<const float*>(address(step.weights));
  return op;
}

Tensor StepCall::input(size_t index) {
  const View& view = step_.inputs[index];
  if (!view) return {};
  return {locate_(view, step_.op->schema.inputs[index]), view.type,
          Shape(view.shape.data(), view.shape.size()), step_.row_stride(index, view).value()};
}

}  // namespace ssmrt::module
