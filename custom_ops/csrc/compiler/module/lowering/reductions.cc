#include "compiler/module/lowering/reductions.h"

#include <cmath>

#include "compiler/module/evaluate.h"
#include "compiler/module/operators.h"

namespace ssmrt::module {
namespace {

Ints reduced_shape(Ints shape, const Ints& axes) {
  for (int64_t axis : axes) shape[axis] = 1;
  return shape;
}

// What reducing no elements gives.
View identity_of(Builder& build, Opcode opcode, DType type, const Ints& shape) {
  if (opcode == Opcode::kAdd || opcode == Opcode::kMultiply) {
    return build.filled(type, shape, opcode == Opcode::kMultiply);
  }
  const bool is_least = opcode == Opcode::kMax;
  if (!is_integer(type)) return build.filled(type, shape, is_least ? -INFINITY : INFINITY);
  const bool is_unsigned = type == DType::kBool || type == DType::kUInt8;
  const int64_t most = is_unsigned ? 255 : INT64_MAX >> (64 - 8 * bytes_of(type));
  const int64_t value = !is_least ? most : is_unsigned ? 0 : -most - 1;
  return build.constant(type, {}, Ints{value}).broadcast(shape);
}

// Combines the two halves of each axis until one element is left. This takes any type, and is what
// the host does with known values.
View reduce_by_halves(Builder& build, View x, const Ints& axes, Opcode opcode) {
  if (x.elements() == 0) return identity_of(build, opcode, x.type, reduced_shape(x.shape, axes));
  for (int64_t axis : axes) {
    std::vector<View> odd_ones;
    for (int64_t size; (size = x.shape[axis]) > 1;) {
      if (size % 2) odd_ones.push_back(x.sliced(axis, size - 1, 1));
      x = build.binary(opcode, x.sliced(axis, 0, size / 2), x.sliced(axis, size / 2, size / 2));
    }
    for (const View& odd : odd_ones) x = build.binary(opcode, x, odd);
  }
  return x;
}

enum class Before { kNothing, kAbs, kSquare };
enum class After { kNothing, kMean, kSqrt, kLog };

View reduce_node(const Site& in, const Ints& axes, Opcode combine, Before before, After after) {
  Builder& build = in.build;
  View x = before == Before::kAbs ? build.apply(in[0], {{Opcode::kAbs}}) : in[0];
  const double count = std::max(reduced_count(x, axes), 1.0);
  const DType type = x.type, wide = is_real(type) ? DType::kFloat32 : type;
  View y;
  // A few elements, such as the two parts of a complex number, are best combined elementwise.
  if (is_real(type) && combine != Opcode::kMultiply && !build.must_know && x.elements() > 0 &&
      count > 3) {
    const Reduction reduction = combine == Opcode::kMax     ? Reduction::kMax
                                : combine == Opcode::kMin   ? Reduction::kMin
                                : before == Before::kSquare ? Reduction::kSumOfSquares
                                                            : Reduction::kSum;
    const bool is_final = after == After::kNothing || after == After::kMean;
    y = reduce(build, x, axes, reduction, after == After::kMean ? 1 / count : 1,
               is_final ? type : wide);
  } else {
    x = build.cast(x, wide);
    if (before == Before::kSquare) x = build.binary(Opcode::kMultiply, x, x);
    y = reduce_by_halves(build, x, axes, combine);
    if (after == After::kMean) y = build.apply(y, {with_constant(Opcode::kDivide, count)});
  }
  if (after == After::kSqrt) return build.map(type, {y}, {{Opcode::kSqrt}});
  return after == After::kLog ? build.map(type, {y}, {{Opcode::kLog}}) : build.cast(y, type);
}

template <Opcode kCombine, Before kBefore = Before::kNothing, After kAfter = After::kNothing>
void lower_reduce(const Site& in) {
  Ints axes = in.integers(1, "axes");
  if (axes.empty() && !in.node.integer("noop_with_empty_axes", 0)) axes = iota(in[0].rank());
  for (int64_t& axis : axes) axis = in.axis(axis, in[0].rank());
  std::sort(axes.rbegin(), axes.rend());
  axes.erase(std::unique(axes.begin(), axes.end()), axes.end());
  View y = reduce_node(in, axes, kCombine, kBefore, kAfter);
  if (!in.node.integer("keepdims", 1)) {
    for (int64_t axis : axes) y = y.without_axis(axis);
  }
  in.define(y);
}

template <Opcode kCombine, After kAfter>
void lower_global_pool(const Site& in) {
  in.require(in[0].rank() >= 3, "its input must have at least 3 axes");
  in.define(reduce_node(in, iota(in[0].rank(), 2), kCombine, Before::kNothing, kAfter));
}

void lower_softmax(const Site& in) {
  const View& x = in[0];
  const bool spans_the_rest = in.node.version < 13;
  const int64_t axis = in.axis(in.node.integer("axis", spans_the_rest ? 1 : -1), x.rank());
  if (x.elements() == 0) return in.define(x);
  const AlongAxes from = in.build.along(x, spans_the_rest ? iota(x.rank(), axis) : Ints{axis});
  const Ints order = from.order();
  const View y = in.build.temporary(x.type, x.shape, order);
  in.build.add(SoftmaxStep{from.view, y.permuted(order).reshaped(from.view.shape).value(),
                           in.node.type == "LogSoftmax"});
  in.define(y);
}

View known_running_sums(Builder& build, const View& x) {
  Ints values = read_integers(build.program, x);
  for (size_t at = 0; at < values.size(); ++at) {
    if (at % x.shape.back()) values[at] = static_cast<uint64_t>(values[at]) + values[at - 1];
  }
  return build.constant(x.type, x.shape, values);
}

// Along the last axis. Those at odd positions are the running sums of pairs, and each of the others
// is one more addition.
View running_sums(Builder& build, const View& x) {
  const int64_t axis = x.rank() - 1, size = x.shape.back(), pairs = size / 2, rest = (size - 1) / 2;
  if (size == 1) return x;
  if (is_integer(x.type) && build.is_known(x)) return known_running_sums(build, x);
  const DType wide = is_real(x.type) ? DType::kFloat32 : x.type;
  const auto sum = [&](const View& a, const View& b) {
    return build.binary(Opcode::kAdd, a, b, wide);
  };
  const View odd =
      running_sums(build, sum(x.sliced(axis, 0, pairs, 2), x.sliced(axis, 1, pairs, 2)));
  const View even = sum(odd.sliced(axis, 0, rest), x.sliced(axis, 2, rest, 2));
  const View y = build.result(x.type, x.shape, x.order(), {x, odd, even});
  build.copy(x.sliced(axis, 0, 1), y.sliced(axis, 0, 1));
  build.copy(odd, y.sliced(axis, 1, pairs, 2));
  build.copy(even, y.sliced(axis, 2, rest, 2));
  return y;
}

void lower_cum_sum(const Site& in) {
  in.require(in[1].elements() == 1, "its axis must be a scalar");
  const int64_t last = in[0].rank() - 1, axis = in.axis(in.integers(1)[0], last + 1);
  Ints axes = iota(last + 1);
  std::swap(axes[axis], axes.back());
  if (in[0].elements() == 0) return in.define(in[0]);
  const bool backwards = in.node.integer("reverse", 0);
  View x = in[0].permuted(axes);
  if (backwards) x = x.flipped(last);
  View y = running_sums(in.build, x);
  if (in.node.integer("exclusive", 0)) {
    const View zeros = in.build.filled(y.type, y.sliced(last, 0, 1).shape, 0);
    y = in.build.concat({zeros, y.sliced(last, 0, y.shape[last] - 1)}, last);
  }
  in.define((backwards ? y.flipped(last) : y).unpermuted(axes));
}

}  // namespace

View reduce(Builder& build, const View& x, const Ints& axes, Reduction reduction, double scale,
            DType type) {
  // Axes that lie apart in memory, as a group's pixels and channels do, are reduced in turn.
  Ints first = axes, rest;
  while (first.size() > 1 && !split_along(x, first)) {
    const auto is_inner = [&](int64_t a, int64_t b) { return x.strides[a] < x.strides[b]; };
    const auto innermost = std::min_element(first.begin(), first.end(), is_inner);
    rest.push_back(*innermost);
    first.erase(innermost);
  }
  if (!rest.empty()) {
    const View partial = reduce(build, x, first, reduction, 1, DType::kFloat32);
    const bool is_sum = reduction == Reduction::kSumOfSquares;
    return reduce(build, partial, rest, is_sum ? Reduction::kSum : reduction, scale, type);
  }
  const AlongAxes from = build.along(x, axes);
  const Ints order = from.order();
  const View y = build.temporary(type, reduced_shape(x.shape, axes), order);
  const View to = y.permuted(order).reshaped({from.view.shape[0], from.view.shape[2]}).value();
  build.add(ReduceStep{from.view, to, reduction, static_cast<float>(scale)});
  return y;
}

Operators reduction_operators() {
  constexpr Opcode kSum = Opcode::kAdd;
  constexpr unsigned kAxes = port_set({1}), kReals = kEvaluates | kRealsOnly;
  return {
      {"ReduceSum", lower_reduce<kSum>, kEvaluates, kAxes},
      {"ReduceProd", lower_reduce<Opcode::kMultiply>, kEvaluates, kAxes},
      {"ReduceMax", lower_reduce<Opcode::kMax>, kEvaluates, kAxes},
      {"ReduceMin", lower_reduce<Opcode::kMin>, kEvaluates, kAxes},
      {"ReduceMean", lower_reduce<kSum, Before::kNothing, After::kMean>, kReals, kAxes},
      {"ReduceLogSum", lower_reduce<kSum, Before::kNothing, After::kLog>, kReals, kAxes},
      {"ReduceSumSquare", lower_reduce<kSum, Before::kSquare>, kEvaluates, kAxes},
      {"ReduceL1", lower_reduce<kSum, Before::kAbs>, kEvaluates, kAxes},
      {"ReduceL2", lower_reduce<kSum, Before::kSquare, After::kSqrt>, kReals, kAxes},
      {"GlobalAveragePool", lower_global_pool<kSum, After::kMean>, kRealsOnly},
      {"GlobalMaxPool", lower_global_pool<Opcode::kMax, After::kNothing>, kRealsOnly},
      {"Softmax", lower_softmax, kRealsOnly},
      {"LogSoftmax", lower_softmax, kRealsOnly},
      {"CumSum", lower_cum_sum, kEvaluates, port_set({1})},
  };
}

}  // namespace ssmrt::module
