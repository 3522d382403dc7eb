#include "cpu/module/instructions.h"

#include <hwy/contrib/math/math-inl.h>

#include <cmath>

#include "cpu/simd/activation.h"
#include "cpu/simd/math.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

using FloatOperands = InstructionOperands<float>;

template <class Map>
HWY_INLINE void map_one(const FloatOperands& operands, const Map& map) {
  const float* v = operands.v;
  float* out = operands.out;
  for (int64_t i = 0, count = operands.count; i < count; i += kLanes) {
    store(map(load(v + i, count - i)), out + i);
  }
}

template <class Map>
HWY_INLINE void map_two(const FloatOperands& operands, const Map& map) {
  const float *v = operands.v, *w = operands.w;
  float* out = operands.out;
  for_each_vector(operands.count, [&](int64_t i, int64_t lanes) SSMRT_INLINE_LAMBDA {
    store(map(load(v + i, lanes), load(w + i, lanes)), out + i);
  });
}

// The C library's function, for the lanes of a vector that Highway's version does not cover.
HWY_NOINLINE Vec by_lane(Vec x, float (*function)(float)) {
  HWY_ALIGN float lanes[kLanes];
  store(x, lanes);
  for (float& lane : lanes) lane = function(lane);
  return load(lanes);
}

HWY_INLINE bool all_within(Vec x, float low, float high) {
  return hn::AllTrue(kTag, hn::And(hn::Ge(x, splat(low)), hn::Le(x, splat(high))));
}

HWY_INLINE Vec error_function(Vec x) {
  const Vec square = hn::Mul(x, x);
  const Vec near_zero = hn::Mul(x, polynomial(square, 1.12837917f, -0.376126389f, 0.112837917f,
                                              -0.0268661706f, 0.00522397763f, -0.000854832702f));
  const Vec tail = normal_tail(Bundle<1>{hn::Mul(x, splat(1.41421356f))})[0];
  const Vec elsewhere = hn::CopySignToAbs(hn::NegMulAdd(splat(2.0f), tail, splat(1.0f)), x);
  return hn::IfThenElse(hn::Lt(square, splat(0.25f)), near_zero, elsewhere);
}

HWY_INLINE Vec as_number(hn::Mask<Tag> mask) { return hn::IfThenElseZero(mask, splat(1.0f)); }
HWY_INLINE hn::Mask<Tag> is_true(Vec x) { return hn::Not(hn::Eq(x, zeros())); }

#define SSMRT_MAP_ONE(expression) \
  map_one(operands, [](Vec v) SSMRT_INLINE_LAMBDA { return expression; })
#define SSMRT_MAP_TWO(expression) \
  map_two(operands, [](Vec v, Vec w) SSMRT_INLINE_LAMBDA { return expression; })

void raise_floats(const Instruction& instruction, const FloatOperands& operands) {
  if (instruction.operand == Instruction::kConstant && !instruction.swapped) {
    const double exponent = instruction.constant;
    if (exponent == 2) return SSMRT_MAP_ONE(hn::Mul(v, v));
    if (exponent == 3) return SSMRT_MAP_ONE(hn::Mul(hn::Mul(v, v), v));
    if (exponent == 0.5) return SSMRT_MAP_ONE(hn::Sqrt(v));
    if (exponent == -0.5) return SSMRT_MAP_ONE(hn::Div(splat(1.0f), hn::Sqrt(v)));
    if (exponent == -1) return SSMRT_MAP_ONE(hn::Div(splat(1.0f), v));
  }
  for (int64_t i = 0; i < operands.count; ++i) {
    operands.out[i] = std::pow(operands.v[i], operands.w[i]);
  }
}

// Wraps around on overflow, as the other integer arithmetic does.
uint64_t raise_integer(int64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  uint64_t result = 1, factor = base;
  for (uint64_t bits = exponent; bits != 0; bits >>= 1, factor *= factor) {
    if (bits & 1) result *= factor;
  }
  return result;
}

}  // namespace

void execute(const Instruction& instruction, const FloatOperands& operands) {
  constexpr float kLargestAngle = 39000;  // for Highway's sine and cosine
  switch (instruction.opcode) {
    case Opcode::kFunction:
      return activate(instruction.function, {operands.v, 0}, {}, 1, operands.count, operands.out,
                      0);
    case Opcode::kAbs:
      return SSMRT_MAP_ONE(hn::Abs(v));
    case Opcode::kCeil:
      return SSMRT_MAP_ONE(hn::Ceil(v));
    case Opcode::kCos:
      return SSMRT_MAP_ONE(all_within(v, -kLargestAngle, kLargestAngle) ? hn::Cos(kTag, v)
                                                                        : by_lane(v, cosf));
    case Opcode::kErf:
      return SSMRT_MAP_ONE(error_function(v));
    case Opcode::kExp:
      return SSMRT_MAP_ONE(exp(v));
    case Opcode::kFloor:
      return SSMRT_MAP_ONE(hn::Floor(v));
    case Opcode::kIsNan:
      return SSMRT_MAP_ONE(as_number(hn::IsNaN(v)));
    case Opcode::kLog:
      return SSMRT_MAP_ONE(all_within(v, 1e-37f, 1e38f) ? hn::Log(kTag, v) : by_lane(v, logf));
    case Opcode::kRound:
      return SSMRT_MAP_ONE(hn::Round(v));
    case Opcode::kSign:
      return SSMRT_MAP_ONE(
          hn::IfThenElse(hn::Gt(hn::Abs(v), zeros()), hn::CopySignToAbs(splat(1.0f), v), v));
    case Opcode::kSin:
      return SSMRT_MAP_ONE(all_within(v, -kLargestAngle, kLargestAngle) ? hn::Sin(kTag, v)
                                                                        : by_lane(v, sinf));
    case Opcode::kSoftplus:
      return SSMRT_MAP_ONE(softplus(v));
    case Opcode::kSqrt:
      return SSMRT_MAP_ONE(hn::Sqrt(v));
    case Opcode::kTanh:
      return SSMRT_MAP_ONE(tanh(v));
    case Opcode::kAdd:
      return SSMRT_MAP_TWO(hn::Add(v, w));
    case Opcode::kSubtract:
      return SSMRT_MAP_TWO(hn::Sub(v, w));
    case Opcode::kMultiply:
      return SSMRT_MAP_TWO(hn::Mul(v, w));
    case Opcode::kDivide:
      return SSMRT_MAP_TWO(hn::Div(v, w));
    case Opcode::kPower:
      return raise_floats(instruction, operands);
    case Opcode::kMin:
      return SSMRT_MAP_TWO(hn::IfThenElse(hn::Or(hn::Lt(v, w), hn::IsNaN(v)), v, w));
    case Opcode::kMax:
      return SSMRT_MAP_TWO(hn::IfThenElse(hn::Or(hn::Gt(v, w), hn::IsNaN(v)), v, w));
    case Opcode::kEqual:
      return SSMRT_MAP_TWO(as_number(hn::Eq(v, w)));
    case Opcode::kLess:
      return SSMRT_MAP_TWO(as_number(hn::Lt(v, w)));
    case Opcode::kLessOrEqual:
      return SSMRT_MAP_TWO(as_number(hn::Le(v, w)));
    case Opcode::kAnd:
      return SSMRT_MAP_TWO(as_number(hn::And(is_true(v), is_true(w))));
    case Opcode::kOr:
      return SSMRT_MAP_TWO(as_number(hn::Or(is_true(v), is_true(w))));
    case Opcode::kSelect:
      for (int64_t i = 0; i < operands.count; i += kLanes) {
        const int64_t lanes = operands.count - i;
        store(hn::IfThenElse(is_true(load(operands.condition + i, lanes)),
                             load(operands.v + i, lanes), load(operands.w + i, lanes)),
              operands.out + i);
      }
      return;
    case Opcode::kSave:
    case Opcode::kLoad:
      return SSMRT_MAP_ONE(v);
  }
}

#undef SSMRT_MAP_ONE
#undef SSMRT_MAP_TWO

void execute(const Instruction& instruction, const InstructionOperands<int64_t>& operands) {
  const auto result = [&](int64_t i) SSMRT_INLINE_LAMBDA -> uint64_t {
    const int64_t v = operands.v[i], w = operands.w ? operands.w[i] : 0;
    const uint64_t bits = v;
    switch (instruction.opcode) {
      case Opcode::kFunction:  // the exact ones
        if (instruction.function == Function::kRelu6) return std::clamp<int64_t>(v, 0, 6);
        return instruction.function == Function::kRelu ? std::max<int64_t>(v, 0) : v;
      case Opcode::kAbs:
        return v < 0 ? -bits : bits;
      case Opcode::kIsNan:
        return 0;
      case Opcode::kSign:
        return (v > 0) - (v < 0);
      case Opcode::kAdd:
        return bits + w;
      case Opcode::kSubtract:
        return bits - w;
      case Opcode::kMultiply:
        return bits * w;
      case Opcode::kDivide:
        return w == 0 ? 0 : w == -1 ? -bits : v / w;
      case Opcode::kPower:
        return raise_integer(v, w);
      case Opcode::kMin:
        return std::min(v, w);
      case Opcode::kMax:
        return std::max(v, w);
      case Opcode::kEqual:
        return v == w;
      case Opcode::kLess:
        return v < w;
      case Opcode::kLessOrEqual:
        return v <= w;
      case Opcode::kAnd:
        return v && w;
      case Opcode::kOr:
        return v || w;
      case Opcode::kSelect:
        return operands.condition[i] ? v : w;
      default:  // copies, and roundings of what is already whole
        return v;
    }
  };
  for (int64_t i = 0; i < operands.count; ++i) operands.out[i] = static_cast<int64_t>(result(i));
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
