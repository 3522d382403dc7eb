// Arithmetic, comparisons, activations and casts. Each becomes one elementwise step.
#include <cmath>

#include "compiler/module/lowering/functions.h"

namespace ssmrt::module {
namespace {

using Op = Opcode;

const Instruction kNot = with_constant(Op::kEqual, 0), kReload = with_input(Op::kLoad, 0);

void lower_as(const Site& in, std::vector<Instruction> instructions) {
  in.define(in.build.map(in.output_type(), {in[0]}, std::move(instructions)));
}

template <Opcode kOpcode>
void lower_unary(const Site& in) {
  lower_as(in, {{kOpcode}});
}

void lower_function(const Site& in) { lower_as(in, {calling(function_of(in.graph, in.node))}); }

// Also for Sum, Min and Max, which take any number of inputs.
View fold_inputs(const Site& in, Opcode opcode) {
  View y = in[0];
  for (size_t port = 1; port < in.node.inputs.size(); ++port) {
    y = in.build.binary(opcode, y, in[port], in.output_type());
  }
  return y;
}

template <Opcode kOpcode>
void lower_binary(const Site& in) {
  in.define(fold_inputs(in, kOpcode));
}

template <Opcode kOpcode>
void lower_mirrored(const Site& in) {
  in.define(in.build.binary(kOpcode, in[1], in[0], DType::kBool));
}

void lower_mean(const Site& in) {
  const auto count = static_cast<double>(in.node.inputs.size());
  in.define(in.build.apply(fold_inputs(in, Op::kAdd), {with_constant(Op::kDivide, count)}));
}

void lower_xor(const Site& in) { in.define(in.build.apply(fold_inputs(in, Op::kEqual), {kNot})); }

// The remainder has the sign of the dividend with `fmod`, and otherwise that of the divisor.
void lower_mod(const Site& in) {
  Builder& build = in.build;
  const auto remainder = [&](const View& a) {
    const View quotient = build.binary(Op::kDivide, a, in[1]);
    return build.binary(Op::kSubtract, a, build.binary(Op::kMultiply, quotient, in[1]));
  };
  const View rest = remainder(in[0]);
  if (in.node.integer("fmod", 0)) return in.define(rest);
  const View signs = build.binary(Op::kMultiply, build.apply(rest, {{Op::kSign}}),
                                  build.apply(in[1], {{Op::kSign}}));
  const View differ = build.map(DType::kBool, {signs}, {with_constant(Op::kLess, 0)});
  in.define(build.select(differ, build.binary(Op::kAdd, rest, in[1]), rest));
}

const char* mod_declines(const Query& in) {
  return is_integer(in[0].type) ? nullptr : "the kernels take the remainder only of integers";
}

void lower_pow(const Site& in) {
  const std::optional<double> exponent = in.build.scalar(in[1]);
  const View x = in[0].broadcast(broadcast_shape(in[0].shape, in[1].shape));
  const Instruction times_x = with_input(Op::kMultiply, 0);
  if (exponent == 1.0) return in.define(x);
  if (exponent == 2.0) return in.define(in.build.apply(x, {times_x}));
  if (exponent == 3.0) return in.define(in.build.apply(x, {times_x, times_x}));
  if (exponent) return in.define(in.build.apply(x, {with_constant(Op::kPower, *exponent)}));
  in.define(in.build.map(x.type, {x, in[1]}, {with_input(Op::kPower, 1)}));
}

const char* pow_declines(const Query& in) {
  if (!is_integer(in[0].type)) return nullptr;
  const std::optional<double> exponent = in.node.has(1) ? in.graph.scalar(in.node.inputs[1]) : 0;
  return exponent == 2.0 || exponent == 3.0 ? nullptr : "the kernels lack powers of integers";
}

void lower_clip(const Site& in) {
  if (function_of(in.graph, in.node) != Function::kNone) return lower_function(in);
  View y = in[0];
  for (const auto& [port, name, opcode] : {std::tuple(1, "min", Op::kMax), {2, "max", Op::kMin}}) {
    if (in.node.has(name)) y = in.build.apply(y, {with_constant(opcode, in.node.real(name, 0))});
    if (in.node.has(port)) y = in.build.binary(opcode, y, in.build.reshape(in[port], {}));
  }
  in.define(y);
}

void lower_hard_sigmoid(const Site& in) {
  if (function_of(in.graph, in.node) != Function::kNone) return lower_function(in);
  lower_as(in, {with_constant(Op::kMultiply, in.node.real("alpha", 0.2f)),
                with_constant(Op::kAdd, in.node.real("beta", 0.5f)), with_constant(Op::kMax, 0),
                with_constant(Op::kMin, 1)});
}

// max(x, 0), plus what the instructions make of min(x, 0).
std::vector<Instruction> rectifier(std::vector<Instruction> below_zero) {
  below_zero.insert(below_zero.begin(), with_constant(Op::kMin, 0));
  below_zero.insert(below_zero.end(),
                    {{Op::kSave}, kReload, with_constant(Op::kMax, 0), with_saved(Op::kAdd)});
  return below_zero;
}

void lower_leaky_relu(const Site& in) {
  const float slope = in.node.real("alpha", 0.01f);
  const Instruction scale = with_constant(Op::kMultiply, slope);
  if (slope > 0 && slope <= 1) return lower_as(in, {scale, with_input(Op::kMax, 0)});
  lower_as(in, rectifier({scale}));
}

// The single step multiplies the slope by 0 where x is positive, so it needs a finite one.
void lower_prelu(const Site& in) {
  Builder& build = in.build;
  const View &x = in[0], slope = in[1].broadcast(x.shape);
  const auto is_finite = [](double value) { return std::isfinite(value); };
  if (build.is_known(in[1])) {
    const std::vector<double> slopes = in.reals(1);
    if (std::all_of(slopes.begin(), slopes.end(), is_finite)) {
      return in.define(build.map(x.type, {x, slope}, rectifier({with_input(Op::kMultiply, 1)})));
    }
  }
  const View is_positive = build.map(DType::kBool, {x}, {with_constant(Op::kLess, 0, true)});
  in.define(build.select(is_positive, x, build.binary(Op::kMultiply, x, slope)));
}

// Elu, Selu and Celu.
void lower_exponential(const Site& in) {
  const bool is_selu = in.node.type == "Selu";
  const float alpha = in.node.real("alpha", is_selu ? 1.67326319f : 1);
  std::vector<Instruction> below_zero{
      {Op::kExp}, with_constant(Op::kSubtract, 1), with_constant(Op::kMultiply, alpha)};
  if (in.node.type == "Celu") {
    below_zero.insert(below_zero.begin(), with_constant(Op::kDivide, alpha));
  }
  std::vector<Instruction> all = rectifier(std::move(below_zero));
  if (is_selu) all.push_back(with_constant(Op::kMultiply, in.node.real("gamma", 1.05070102f)));
  lower_as(in, std::move(all));
}

void lower_swish(const Site& in) {
  const float alpha = in.node.real("alpha", 1);
  if (alpha == 1) return lower_as(in, {calling(Function::kSilu)});
  lower_as(in, {with_constant(Op::kMultiply, alpha), calling(Function::kSigmoid),
                with_input(Op::kMultiply, 0)});
}

void lower_mish(const Site& in) {
  lower_as(in, {{Op::kSoftplus}, {Op::kTanh}, with_input(Op::kMultiply, 0)});
}

void lower_softsign(const Site& in) {
  lower_as(in, {{Op::kAbs}, with_constant(Op::kAdd, 1), {Op::kDivide, 0, true}});
}

void lower_is_inf(const Site& in) {
  const bool below = in.node.integer("detect_negative", 1);
  const bool above = in.node.integer("detect_positive", 1);
  if (below && above) return lower_as(in, {{Op::kAbs}, with_constant(Op::kEqual, INFINITY)});
  lower_as(in, {with_constant(Op::kEqual, below ? -INFINITY : above ? INFINITY : NAN)});
}

void lower_cast(const Site& in) { in.define(in.build.cast(in[0], in.output_type())); }
void lower_where(const Site& in) { in.define(in.build.select(in[0], in[1], in[2])); }

// What is left of a node whose constant has been folded into a layer, or of a decomposed function:
// broadcasting against that constant may have added axes.
void lower_rewritten(const Site& in) {
  const View x = in[0].with_rank(in.node.integer("rank", 0));
  const auto function = static_cast<Function>(in.node.integer("function", 0));
  in.define(function == Function::kNone ? x : in.build.apply(x, {calling(function)}));
}

}  // namespace

Function function_of(const Graph& graph, const Node& node) {
  const std::string& type = node.type;
  if (!node.op || !node.has(size_t{0}) || !is_real(graph.input(node, 0).type)) {
    return Function::kNone;
  }
  if (type == "Function") return static_cast<Function>(node.integer("function", 0));
  if (type == "Relu") return Function::kRelu;
  if (type == "Sigmoid") return Function::kSigmoid;
  if (type == "HardSwish") return Function::kHardSwish;
  if (type == "Gelu") {
    return node.text("approximate", "none") == "tanh" ? Function::kGeluTanh : Function::kGelu;
  }
  if (type == "HardSigmoid" && std::abs(node.real("alpha", 0.2f) * 6 - 1) < 1e-6 &&
      node.real("beta", 0.5f) == 0.5f) {
    return Function::kHardSigmoid;
  }
  const auto bound = [&](size_t port, const char* name) {
    return node.has(port) ? graph.scalar(node.inputs[port]) : node.real(name, NAN);
  };
  const bool is_relu6 = type == "Clip" && bound(1, "min") == 0.0 && bound(2, "max") == 6.0;
  return is_relu6 ? Function::kRelu6 : Function::kNone;
}

Operators elementwise_operators() {
  constexpr unsigned kReals = kEvaluates | kRealsOnly;
  return {
      {"Abs", lower_unary<Op::kAbs>, kEvaluates},
      {"Ceil", lower_unary<Op::kCeil>, kEvaluates},
      {"Cos", lower_unary<Op::kCos>, kEvaluates},
      {"Erf", lower_unary<Op::kErf>, kReals},
      {"Exp", lower_unary<Op::kExp>, kEvaluates},
      {"Floor", lower_unary<Op::kFloor>, kEvaluates},
      {"IsNaN", lower_unary<Op::kIsNan>, kEvaluates},
      {"Log", lower_unary<Op::kLog>, kEvaluates},
      {"Round", lower_unary<Op::kRound>, kEvaluates},
      {"Sign", lower_unary<Op::kSign>, kEvaluates},
      {"Sin", lower_unary<Op::kSin>, kEvaluates},
      {"Softplus", lower_unary<Op::kSoftplus>, kEvaluates},
      {"Sqrt", lower_unary<Op::kSqrt>, kEvaluates},
      {"Tanh", lower_unary<Op::kTanh>, kEvaluates},
      {"IsInf", lower_is_inf, kEvaluates},
      {"Neg", [](const Site& in) { lower_as(in, {with_constant(Op::kMultiply, -1)}); }, kEvaluates},
      {"Not", [](const Site& in) { lower_as(in, {kNot}); }, kEvaluates},
      {"Reciprocal", [](const Site& in) { lower_as(in, {with_constant(Op::kDivide, 1, true)}); },
       kEvaluates},

      {"Add", lower_binary<Op::kAdd>, kEvaluates},
      {"Sum", lower_binary<Op::kAdd>, kEvaluates},
      {"Sub", lower_binary<Op::kSubtract>, kEvaluates},
      {"Mul", lower_binary<Op::kMultiply>, kEvaluates},
      {"Div", lower_binary<Op::kDivide>, kEvaluates},
      {"Min", lower_binary<Op::kMin>, kEvaluates},
      {"Max", lower_binary<Op::kMax>, kEvaluates},
      {"Equal", lower_binary<Op::kEqual>, kEvaluates},
      {"Less", lower_binary<Op::kLess>, kEvaluates},
      {"LessOrEqual", lower_binary<Op::kLessOrEqual>, kEvaluates},
      {"Greater", lower_mirrored<Op::kLess>, kEvaluates},
      {"GreaterOrEqual", lower_mirrored<Op::kLessOrEqual>, kEvaluates},
      {"And", lower_binary<Op::kAnd>, kEvaluates},
      {"Or", lower_binary<Op::kOr>, kEvaluates},
      {"Xor", lower_xor, kEvaluates},
      {"Mean", lower_mean, kEvaluates},
      {"Mod", lower_mod, kEvaluates, 0, mod_declines},
      {"Pow", lower_pow, kEvaluates, 0, pow_declines},
      {"Clip", lower_clip, kEvaluates},
      {"Where", lower_where, kEvaluates},
      {"Cast", lower_cast, kEvaluates},
      {"CastLike", lower_cast, kEvaluates},

      {"Relu", lower_function, kReals},
      {"Sigmoid", lower_function, kReals},
      {"Gelu", lower_function, kReals},
      {"HardSwish", lower_function, kReals},
      {"HardSigmoid", lower_hard_sigmoid, kReals},
      {"LeakyRelu", lower_leaky_relu, kReals},
      {"PRelu", lower_prelu, kReals},
      {"Elu", lower_exponential, kReals},
      {"Selu", lower_exponential, kReals},
      {"Celu", lower_exponential, kReals},
      {"Swish", lower_swish, kReals},
      {"Mish", lower_mish, kReals},
      {"Softsign", lower_softsign, kReals},
  };
}

Operators rewritten_elementwise_operators() {
  return {{"Folded", lower_rewritten, kEvaluates}, {"Function", lower_rewritten, kEvaluates}};
}

}  // namespace ssmrt::module
