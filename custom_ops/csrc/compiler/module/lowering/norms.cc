// Normalisations. Those over axes that lie innermost in memory run on the LayerNorm kernel, and the
// others as two reductions and elementwise steps, in the layout that their input has.
#include "compiler/module/lowering/norms.h"

#include "compiler/module/lowering/reductions.h"

namespace ssmrt::module {
namespace {

struct Normalisation {
  Ints axes;
  View weight, bias;  // optional; they broadcast to x
  float eps;
  bool subtracts_mean = true;
};

View scaled_and_shifted(Builder& build, View y, const View& weight, const View& bias, DType type) {
  if (weight) y = build.binary(Opcode::kMultiply, y, weight.broadcast(y.shape), y.type);
  if (bias) y = build.binary(Opcode::kAdd, y, bias.broadcast(y.shape), y.type);
  return build.cast(y, type);
}

// A group's statistics repeat over its few channels. Where those lie innermost, this stores the
// repeats, so that elementwise steps run along all the channels at once.
View spread(Builder& build, const View& statistic, const View& x) {
  constexpr int64_t kMostRepeats = 64;
  Ints order = x.order();
  while (order.size() > 1 && x.shape[order.back()] == 1) order.pop_back();
  const int64_t innermost = order.back();
  const View ranked = statistic.with_rank(x.rank());
  if (ranked.shape[innermost] != 1 || x.shape[innermost] > kMostRepeats ||
      ranked.elements() * kMostRepeats > x.elements()) {
    return statistic;
  }
  Ints shape = ranked.shape;
  shape[innermost] = x.shape[innermost];
  return build.apply(ranked.broadcast(shape), {with_constant(Opcode::kMultiply, 1)});
}

View normalise_by_reductions(Builder& build, const View& x, const Normalisation& norm, DType type) {
  constexpr DType kWide = DType::kFloat32;
  const double share = 1 / reduced_count(x, norm.axes);
  View centred = x;
  if (norm.subtracts_mean) {
    const View mean = reduce(build, x, norm.axes, Reduction::kSum, share, kWide);
    centred = build.binary(Opcode::kSubtract, x, spread(build, mean, x), kWide);
  }
  const View variance = reduce(build, centred, norm.axes, Reduction::kSumOfSquares, share, kWide);
  const View factor = build.apply(variance, {with_constant(Opcode::kAdd, norm.eps),
                                             {Opcode::kSqrt},
                                             with_constant(Opcode::kDivide, 1, true)});
  const View y = build.binary(Opcode::kMultiply, centred, spread(build, factor, x), kWide);
  const auto spread_parameter = [&](const View& given) {
    return given && given.rank() <= x.rank() ? spread(build, given, x) : given;
  };
  return scaled_and_shifted(build, y, spread_parameter(norm.weight), spread_parameter(norm.bias),
                            type);
}

// A weight or bias as the kernel takes it. Absent unless it is a constant and alike for all rows.
View row_of_parameters(Builder& build, const View& given, const View& x, const Ints& order,
                       const Ints& rows) {
  if (!given || !(build.is_known(given) || build.program[given].place == Place::kWeight)) return {};
  const View all = given.broadcast(x.shape).permuted(order);
  const std::optional<View> table = all.reshaped(rows);
  if (!table || (rows[0] > 1 && table->strides[0] != 0)) return {};
  const View row = build.contiguous(build.cast(table->without_axis(0), DType::kFloat32));
  return build.program[row].place == Place::kArena ? View{} : row;
}

View normalise(Builder& build, const View& x, const Normalisation& norm, DType type) {
  if (x.elements() == 0) return build.known(type, x.shape);
  const std::optional<AlongAxes> from = split_along(x, norm.axes);
  if (!from || from->view.shape[2] != 1 || !from->view.without_axis(2).has_contiguous_rows()) {
    return normalise_by_reductions(build, x, norm, type);
  }
  const Ints order = from->order();
  NormStep step;
  step.x = from->view.without_axis(2);
  step.weight = row_of_parameters(build, norm.weight, x, order, step.x.shape);
  const View late_weight = step.weight ? View{} : norm.weight;
  if (!late_weight) step.bias = row_of_parameters(build, norm.bias, x, order, step.x.shape);
  const View late_bias = step.bias ? View{} : norm.bias;
  const View y = build.temporary(type, x.shape, order);
  step.y = y.permuted(order).reshaped(step.x.shape).value();
  step.eps = norm.eps;
  step.subtracts_mean = norm.subtracts_mean;
  build.add(std::move(step));
  return scaled_and_shifted(build, y, late_weight, late_bias, type);
}

// LayerNormalization and RMSNormalization. A norm over the last axis is worth a copy that makes
// that axis contiguous, because a linear layer, which needs the same, usually follows.
void lower_layer_norm(const Site& in) {
  const int64_t rank = in[0].rank(), first = in.axis(in.node.integer("axis", -1), rank);
  const View x = first == rank - 1 ? in.build.with_contiguous_rows(in[0]) : in[0];
  const Normalisation norm{iota(rank, first), in[1], in.node.has(2) ? in[2] : View{},
                           in.node.real("epsilon", 1e-5f), in.node.type == "LayerNormalization"};
  in.define(normalise(in.build, x, norm, in.output_type()));
}

// What the rule "spelled_norms" makes. Its constants may broadcast x, as Mul and Add would.
void lower_spelled_norm(const Site& in) {
  Normalisation norm{in.axes(in.node.integers("axes"), in[0].rank()),
                     in.node.has(1) ? in[1] : View{}, in.node.has(2) ? in[2] : View{},
                     in.node.real("epsilon", 0), in.node.integer("subtracts_mean", 0) != 0};
  const View x = in[0].broadcast(
      broadcast_shape(in[0].shape, broadcast_shape(norm.weight.shape, norm.bias.shape)));
  for (int64_t& axis : norm.axes) axis += x.rank() - in[0].rank();
  in.define(normalise(in.build, x, norm, x.type));
}

// A vector with an element for each channel, so that it broadcasts to the node's first input.
View per_channel(const Site& in, size_t port) {
  in.require(in[0].rank() >= 2, "its input must have channels");
  in.require(in[port].shape == Ints{in[0].shape[1]}, "it needs a parameter for each channel");
  View view = in[port];
  while (view.rank() + 1 < in[0].rank()) view = view.with_axis(1);
  return view;
}

void lower_instance_norm(const Site& in) {
  const Normalisation norm{iota(in[0].rank(), 2), per_channel(in, 1), per_channel(in, 2),
                           in.node.real("epsilon", 1e-5f)};
  in.define(normalise(in.build, in[0], norm, in[0].type));
}

// x is (batch, channels, ...). The weight and bias, if present, have an element for each group.
View normalise_groups(Builder& build, const View& x, int64_t groups, Normalisation norm) {
  Ints shape = x.shape;
  shape[1] /= groups;
  shape.insert(shape.begin() + 1, groups);
  norm.axes = iota(shape.size(), 2);
  for (View* parameter : {&norm.weight, &norm.bias}) {
    while (*parameter && parameter->rank() < x.rank()) *parameter = parameter->with_axis(1);
  }
  return build.reshape(normalise(build, build.reshape(x, shape), norm, x.type), x.shape);
}

void lower_group_norm(const Site& in) {
  const View& x = in[0];
  const View weight = per_channel(in, 1), bias = per_channel(in, 2);
  const int64_t groups = in.node.integer("num_groups", 0);
  in.require(groups > 0 && x.shape[1] % groups == 0, "its groups do not divide its channels");
  const View y =
      normalise_groups(in.build, x, groups, {{}, {}, {}, in.node.real("epsilon", 1e-5f)});
  in.define(scaled_and_shifted(in.build, y, weight, bias, x.type));
}

const char* group_norm_declines(const Query& in) {
  return in.node.version < 21 ? "the compiler does not have this version of the op" : nullptr;
}

void lower_batch_norm(const Site& in) {
  Builder& build = in.build;
  const auto parameter = [&](size_t port) {
    return build.cast(per_channel(in, port), DType::kFloat32);
  };
  const View deviation = build.apply(
      parameter(4), {with_constant(Opcode::kAdd, in.node.real("epsilon", 1e-5f)), {Opcode::kSqrt}});
  const View scale = build.binary(Opcode::kDivide, parameter(1), deviation);
  const View shift = build.binary(Opcode::kSubtract, parameter(2),
                                  build.binary(Opcode::kMultiply, parameter(3), scale));
  in.define(build.map(in[0].type, {in[0], scale, shift},
                      {with_input(Opcode::kMultiply, 1), with_input(Opcode::kAdd, 2)}));
}

const char* batch_norm_declines(const Query& in) {
  if (!in.node.integer("spatial", 1)) return "it has statistics for each pixel";
  if (in[0].shape && in[0].shape->size() < 2) return "its input has no channels";
  return in.node.integer("training_mode", 0) ? "it is in training mode" : nullptr;
}

}  // namespace

std::optional<View> lower_reshaped_group_norm(const Site& in, const Ints& shape) {
  const std::optional<Site> norm = in.producer(0, "InstanceNormalization");
  const std::optional<Site> before = norm ? norm->producer(0, "Reshape") : std::nullopt;
  if (!before || !in.rules.allow("group_norms")) return std::nullopt;
  const View& x = (*before)[0];
  const Ints& grouped = in[0].shape;
  if (x.shape != shape || x.rank() < 2 || x.elements() == 0 || grouped[0] != shape[0] ||
      shape[1] % grouped[1]) {
    return std::nullopt;
  }
  in.rules.count("group_norms");
  return normalise_groups(in.build, x, grouped[1],
                          {{}, (*norm)[1], (*norm)[2], norm->node.real("epsilon", 1e-5f)});
}

Operators rewritten_norm_operators() { return {{"Norm", lower_spelled_norm}}; }

Operators norm_operators() {
  return {
      {"LayerNormalization", lower_layer_norm, kRealsOnly},
      {"RMSNormalization", lower_layer_norm, kRealsOnly},
      {"InstanceNormalization", lower_instance_norm, kRealsOnly},
      {"GroupNormalization", lower_group_norm, kRealsOnly, 0, group_norm_declines},
      {"BatchNormalization", lower_batch_norm, kRealsOnly, 0, batch_norm_declines},
  };
}

}  // namespace ssmrt::module
