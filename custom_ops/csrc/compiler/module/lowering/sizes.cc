// Ops whose results are always known: they follow from shapes, or from known inputs.
#include <cmath>

#include "compiler/module/evaluate.h"
#include "compiler/module/operators.h"

namespace ssmrt::module {
namespace {

void lower_shape(const Site& in) {
  const Ints& shape = in[0].shape;
  const int64_t rank = in[0].rank();
  const auto position = [&](int64_t given) {
    return std::clamp<int64_t>(given < 0 ? given + rank : given, 0, rank);
  };
  const int64_t first = position(in.node.integer("start", 0));
  const int64_t end = std::max(position(in.node.integer("end", rank)), first);
  in.define(in.build.constant(DType::kInt64, {end - first},
                              Ints(shape.begin() + first, shape.begin() + end)));
}

void lower_size(const Site& in) {
  in.define(in.build.constant(DType::kInt64, {}, Ints{in[0].elements()}));
}

// The attribute holds the bytes of its tensor.
void lower_constant_of_shape(const Site& in) {
  const View scalar = in.build.known(in.output_type(), {});
  const std::string bytes = in.node.text("value", std::string(bytes_of(scalar.type), '\0'));
  in.require(static_cast<int64_t>(bytes.size()) == bytes_of(scalar.type),
             "its value must have one element");
  bytes.copy(in.build.program[scalar].host.get(), bytes.size());
  in.define(scalar.broadcast(in.integers(0)));
}

// Each element is the one before plus the step, in the output's type, as in onnxruntime.
template <class T>
void fill_range(const Site& in, const View& y, T first, T step) {
  T* const values = reinterpret_cast<T*>(in.build.program[y].host.get());
  for (int64_t at = 0; at < y.shape[0]; ++at) values[at] = at ? values[at - 1] + step : first;
}

void lower_range(const Site& in) {
  in.require(in[0].elements() == 1 && in[1].elements() == 1 && in[2].elements() == 1,
             "its inputs must be scalars");
  const DType type = in[0].type;
  const double first = in.reals(0)[0], step = in.reals(2)[0];
  in.require(step != 0, "its step must not be 0");
  double span = in.reals(1)[0] - first;
  if (type == DType::kFloat32) span = static_cast<float>(span);
  if (type == DType::kInt64 && std::abs(span) < 0x1p62) {
    span = static_cast<double>(in.integers(1)[0] - in.integers(0)[0]);
  }
  const double count = std::ceil(span / step);
  in.require(count < 0x1p48, "it would have too many elements");
  const View y = in.build.known(type, {static_cast<int64_t>(std::max(count, 0.0))});
  if (type == DType::kInt64) fill_range(in, y, in.integers(0)[0], in.integers(2)[0]);
  if (type == DType::kInt32) fill_range<int32_t>(in, y, first, step);
  if (type == DType::kFloat32) fill_range<float>(in, y, first, step);
  if (type == kFloat64) fill_range(in, y, first, step);
  in.define(y);
}

const char* range_declines(const Query& in) {
  return bytes_of(in[0].type) < 4 ? "the kernels do not have its type" : nullptr;
}

void lower_non_zero(const Site& in) {
  const View x = in[0].with_rank(1);
  const std::vector<double> values = in.reals(0);
  Ints found, indices;
  for (size_t at = 0; at < values.size(); ++at) {
    if (values[at] != 0) found.push_back(at);
  }
  const Ints strides = View::dense(0, x.type, x.shape, iota(x.rank())).strides;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    for (int64_t at : found) indices.push_back(at / strides[axis] % x.shape[axis]);
  }
  const auto count = static_cast<int64_t>(found.size());
  in.define(in.build.constant(DType::kInt64, {x.rank(), count}, indices));
}

}  // namespace

Operators size_operators() {
  return {
      {"Shape", lower_shape, kEvaluates | kReadsShape},
      {"Size", lower_size, kEvaluates | kReadsShape},
      {"ConstantOfShape", lower_constant_of_shape, kEvaluates, port_set({0})},
      {"Range", lower_range, kEvaluates, port_set({0, 1, 2}), range_declines},
      {"NonZero", lower_non_zero, kEvaluates, port_set({0})},
  };
}

}  // namespace ssmrt::module
