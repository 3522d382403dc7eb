// Standard nodes become views, which cost nothing, or Linear and Pointwise steps.
#include <limits>

#include "compiler/lowering/node_reader.h"
#include "core/floats.h"

namespace ssmrt::graph {
namespace {

Shape with_first_size(const Shape& shape, int64_t size) {
  return Shape{size} + Shape(shape.begin() + 1, shape.rank() - 1);
}

// `count` positions from `first` along the second axis.
View part_of(const View& whole, int64_t first, int64_t count) {
  const int64_t inner = with_first_size(whole.shape, 1).elements();
  return {whole.buffer, whole.offset + first * inner, with_first_size(whole.shape, count)};
}

void lower_identity(const NodeReader& in) { in.define(0, in.any(0)); }

void lower_reshape(const NodeReader& in) {
  const View x = in.activations(0);
  std::vector<int64_t> sizes = in.integers(1);
  const bool zero_copies = in.attribute<int64_t>("allowzero", 0) == 0;
  constexpr std::string_view kMixesRows = "does not keep the first axis";
  in.require(!sizes.empty() && (sizes[0] == -1 || (sizes[0] == 0 && zero_copies)), kMixesRows);
  int64_t* inferred = nullptr;
  for (size_t axis = 1; axis < sizes.size(); ++axis) {
    if (sizes[axis] == 0 && zero_copies && axis <= x.shape.rank()) sizes[axis] = x.shape[axis - 1];
    if (sizes[axis] == -1 && sizes[0] == 0 && !inferred) *(inferred = &sizes[axis]) = 1;
  }
  const auto row = [&] { return checked_shape(sizes.data() + 1, sizes.size() - 1, "a Reshape"); };
  if (inferred && row().elements() > 0) *inferred = x.width() / row().elements();
  in.require(row().elements() == x.width() && x.width() > 0, kMixesRows);
  in.define(0, {x.buffer, x.offset, row()});
}

void lower_split(const NodeReader& in) {
  const View x = in.activations(0);
  in.require_second_axis(in.attribute<int64_t>("axis", 0), x);
  const int64_t length = x.shape[0], parts = static_cast<int64_t>(in.node.outputs.size());
  std::vector<int64_t> sizes =
      in.has(1) ? in.integers(1) : in.attribute("split", std::vector<int64_t>());
  if (sizes.empty()) {
    sizes.assign(parts, (length + parts - 1) / parts);
    sizes.back() = length - (parts - 1) * sizes[0];
  }
  constexpr std::string_view kMisfit = "has sizes that do not add up to its input";
  in.require(sizes.size() == in.node.outputs.size(), kMisfit);
  int64_t first = 0;
  for (size_t part = 0; part < sizes.size(); first += sizes[part++]) {
    in.require(sizes[part] >= 0 && sizes[part] <= length - first, kMisfit);
    in.define(part, part_of(x, first, sizes[part]));
  }
  in.require(first == length, kMisfit);
}

void lower_slice(const NodeReader& in) {
  const View x = in.activations(0);
  const auto only = [&](size_t input) {
    const std::vector<int64_t> values = in.integers(input);
    in.require(values.size() == 1, "cuts more than one axis");
    return values[0];
  };
  in.require_second_axis(in.has(3) ? only(3) : 0, x);
  in.require(!in.has(4) || only(4) == 1, "has a step other than 1");
  const auto position = [length = x.shape[0]](int64_t given) {
    return std::clamp<int64_t>(given < 0 ? given + length : given, 0, length);
  };
  const int64_t first = position(only(1));
  in.define(0, part_of(x, first, std::max<int64_t>(position(only(2)) - first, 0)));
}

void lower_concat(const NodeReader& in) {
  const View first = in.activations(0);
  in.require_second_axis(in.attribute<int64_t>("axis", 0), first);
  int64_t length = 0;
  for (size_t input = 0; input < in.node.inputs.size(); ++input) {
    const View part = in.activations(input);
    in.require_same_rows(first, part);
    in.require(part.shape.rank() > 0 && part.shape == with_first_size(first.shape, part.shape[0]),
               "joins tensors whose shapes do not fit");
    length += part.shape[0];
  }
  const View y = in.temporary(first, in.program[first].type, with_first_size(first.shape, length));
  int64_t done = 0;
  for (size_t input = 0; input < in.node.inputs.size(); ++input) {
    const View part = in.activations(input);
    in.program.steps.push_back(PointwiseStep{part, {}, {}, part_of(y, done, part.shape[0]), {}});
    done += part.shape[0];
  }
  in.define(0, y);
}

void add_pointwise(const NodeReader& in, const View& x, const Epilogue& epilogue, DType type,
                   const View& other = {}) {
  const View y = in.temporary(x, type, x.shape);
  in.program.steps.push_back(PointwiseStep{x, {}, other, y, epilogue});
  in.define(0, y);
}

void lower_cast(const NodeReader& in) {
  const auto type = static_cast<DType>(in.attribute<int64_t>("to", 0));
  const SourceTensor* constant = in.constant(0);
  if (constant && is_activation_type(constant->type) && type == DType::kFloat32) {
    return in.define_upcast(*constant);
  }
  if (in.program[in.any(0)].place == Place::kIndices) {
    in.require(type == DType::kInt32 || type == DType::kInt64 || type == kFloat64,
               "makes numbers of indices");
    return lower_identity(in);
  }
  in.require(is_activation_type(type), "gives a type other than fp32, fp16 or bf16");
  const View x = in.activations(0);
  in.program[x].type == type ? lower_identity(in) : add_pointwise(in, x, {}, type);
}

// Export clips ids before it narrows them, so that one beyond 32 bits stays out of range. Here
// the host checks the ids as they were given.
void lower_clip(const NodeReader& in) {
  const auto is = [&](size_t input, double value) {
    const SourceTensor* bound = in.constant(input);
    return bound && bound->type == kFloat64 && bound->shape.empty() &&
           *static_cast<const double*>(bound->data) == value;
  };
  in.require(in.program[in.any(0)].place == Place::kIndices && is(1, -1) &&
                 is(2, std::numeric_limits<int32_t>::max()),
             "does more than keep indices within 32 bits");
  lower_identity(in);
}

template <Function kFunction>
void lower_function(const NodeReader& in) {
  const View x = in.activations(0);
  add_pointwise(in, x, {kFunction}, in.program[x].type);
}

void lower_gelu(const NodeReader& in) {
  const bool is_exact = in.attribute<std::string>("approximate", "none") != "tanh";
  is_exact ? lower_function<Function::kGelu>(in) : lower_function<Function::kGeluTanh>(in);
}

float scalar_of(const SourceTensor& constant) {
  if (constant.type == DType::kFloat32) return *static_cast<const float*>(constant.data);
  return upcast_bits(*static_cast<const uint16_t*>(constant.data), constant.type);
}

// Whether a constant repeats unchanged over rows of this shape.
bool is_one_row(const Shape& constant, const Shape& row) {
  return constant == row || constant == Shape{1} + row;
}

template <Combine kCombine>
void lower_binary(const NodeReader& in) {
  const size_t first = in.constant(0) ? 1 : 0;
  const View x = in.activations(first), other = in.any(1 - first);
  const DType type = in.program[x].type;
  const SourceTensor* constant = in.constant(1 - first);
  in.require(in.program[other].type == type, "has operands of different types");
  if (constant && kCombine == Combine::kMultiply && other.width() == 1 &&
      other.shape.rank() <= x.shape.rank() + 1) {
    return add_pointwise(in, x, {Function::kNone, scalar_of(*constant)}, type);
  }
  if (!constant) in.require_same_rows(x, other);
  in.require(constant ? is_one_row(other.shape, x.shape) : other.shape == x.shape,
             "broadcasts along an axis other than the first");
  add_pointwise(in, x, {Function::kNone, 1, kCombine}, type, other);
}

void lower_gather(const NodeReader& in) {
  in.require(in.attribute<int64_t>("axis", 0) == 0, "works on an axis other than the first");
  const bool is_table = in.constant(0);
  const View x = is_table ? in.matrix(0, false) : in.activations(0), rows = in.token_indices(1);
  const DType type = in.is_upcast(0) ? DType::kFloat32 : in.program[x].type;
  const View y = in.temporary(rows, type, is_table ? Shape{x.shape[1]} : x.shape);
  in.program.steps.push_back(PointwiseStep{x, rows, {}, y, {}});
  in.define(0, y);
}

View add_linear(const NodeReader& in, bool is_stored_by_features, bool has_bias) {
  LinearStep step;
  step.x = in.activations(0);
  step.weight = in.matrix(1, !is_stored_by_features);
  const DType type = in.program[step.x].type;
  const Shape features{step.weight.shape[0]};
  const DType weight_type = in.is_upcast(1) ? DType::kFloat32 : in.program[step.weight].type;
  in.require(step.x.shape == Shape{step.weight.shape[1]} && weight_type == type,
             "needs an input of (tokens, width) that fits its matrix");
  if (has_bias) {
    step.bias = in.any(2);
    in.require(is_one_row(step.bias.shape, features) && in.program[step.bias].type == type,
               "adds something other than a constant for each output");
  }
  step.y = in.temporary(step.x, type, features);
  in.program.steps.push_back(step);
  return step.y;
}

void lower_matmul(const NodeReader& in) { in.define(0, add_linear(in, false, false)); }

void lower_gemm(const NodeReader& in) {
  in.require(in.attribute<int64_t>("transA", 0) == 0, "transposes its tokens");
  in.require(in.attribute("alpha", 1.0f) == 1 && (!in.has(2) || in.attribute("beta", 1.0f) == 1),
             "has a factor other than 1");
  const View product = add_linear(in, in.attribute<int64_t>("transB", 0) != 0, in.constant(2));
  if (!in.has(2) || in.constant(2)) return in.define(0, product);

  // onnxruntime fuses a MatMul and any Add into such a Gemm, so C may be activations.
  const View other = in.activations(2);
  in.require_same_rows(product, other);
  in.require(other.shape == product.shape, "broadcasts along an axis other than the first");
  add_pointwise(in, product, {Function::kNone, 1, Combine::kAdd}, in.program[product].type, other);
}

struct Lowering {
  std::string_view type;
  void (*lower)(const NodeReader&);
};

constexpr Lowering kLowerings[] = {
    {"Add", lower_binary<Combine::kAdd>},
    {"Cast", lower_cast},
    {"Clip", lower_clip},
    {"Concat", lower_concat},
    {"Gather", lower_gather},
    {"Gelu", lower_gelu},
    {"Gemm", lower_gemm},
    {"Identity", lower_identity},
    {"MatMul", lower_matmul},
    {"Mul", lower_binary<Combine::kMultiply>},
    {"Relu", lower_function<Function::kRelu>},
    {"Reshape", lower_reshape},
    {"Sigmoid", lower_function<Function::kSigmoid>},
    {"Slice", lower_slice},
    {"Split", lower_split},
};

}  // namespace

void lower_standard_node(const NodeReader& in) {
  in.require(!in.node.outputs.empty(), "has no output");
  for (const Lowering& known : kLowerings) {
    if (known.type == in.node.type) return known.lower(in);
  }
  in.refuse("is of a type that the provider has no kernel for");
}

}  // namespace ssmrt::graph
