// Elementwise steps of a compiled graph. A task owns whole rows, and works in blocks that fit L1.
#include "cpu/simd/activation.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/epilogue.h"
#include "cpu/simd/math.h"
#include "cpu/tasks.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

HWY_INLINE Vec gelu_tanh(Vec x) {
  return hn::Mul(x, sigmoid(hn::Mul(x, polynomial(hn::Mul(x, x), 1.59576912f, 0.0713548163f))));
}

HWY_INLINE Vec quick_gelu(Vec x) { return hn::Mul(x, sigmoid(hn::Mul(x, splat(1.702f)))); }

HWY_INLINE Vec hard_sigmoid(Vec x) {
  return at_most(at_least(polynomial(x, 0.5f, 1.0f / 6), 0), 1);
}

void apply_function(Function function, float* values, int64_t count) {
  const auto named = [&](Activation activation) { activate(activation, values, 0, 1, count); };
  const auto each = [&](const auto& map) SSMRT_INLINE_LAMBDA {
    for (int64_t i = 0; i < count; i += kLanes) store(map(load(values + i, count - i)), values + i);
  };
  switch (function) {
    case Function::kNone:
      return;
    case Function::kSilu:
      return named(Activation::kSilu);
    case Function::kRelu:
      return named(Activation::kRelu);
    case Function::kRelu2:
      return named(Activation::kRelu2);
    case Function::kGelu:
      return named(Activation::kGelu);
    case Function::kRelu6:
      return named(Activation::kRelu6);
    case Function::kHardSwish:
      return named(Activation::kHardSwish);
    case Function::kSigmoid:
      return each([](Vec x) SSMRT_INLINE_LAMBDA { return sigmoid(x); });
    case Function::kGeluTanh:
      return each([](Vec x) SSMRT_INLINE_LAMBDA { return gelu_tanh(x); });
    case Function::kHardSigmoid:
      return each([](Vec x) SSMRT_INLINE_LAMBDA { return hard_sigmoid(x); });
    case Function::kQuickGelu:
      return each([](Vec x) SSMRT_INLINE_LAMBDA { return quick_gelu(x); });
  }
}

void map_rows(const Pointwise& map, Range rows) {
  constexpr int64_t kBlock = 1024;
  HWY_ALIGN float values[kBlock], others[kBlock];
  const Input x(map.x.type, map.x.data, map.x.stride);
  const Input other(map.other.type, map.other.data, map.other.stride);
  const Output y(map.y.type, map.y.data, map.y.stride);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    for (int64_t first = 0; first < map.width; first += kBlock) {
      const int64_t count = std::min(kBlock, map.width - first);
      x.read(map.x_rows ? map.x_rows[row] : row, first, count, values);
      evaluate(map.epilogue, values, other ? other.view(row, first, count, others) : nullptr,
               count);
      y.write(row, first, count, values);
    }
  }
}

}  // namespace

void evaluate(const Epilogue& epilogue, float* values, const float* other, int64_t count) {
  apply_function(epilogue.function, values, count);
  if (epilogue.scale != 1) scale(values, count, epilogue.scale, values);
  if (epilogue.combine == Combine::kNone) return;
  const bool adds = epilogue.combine == Combine::kAdd;
  for_each_vector(count, [&](int64_t i, int64_t lanes) SSMRT_INLINE_LAMBDA {
    const Vec a = load(values + i, lanes), b = load(other + i, lanes);
    store(adds ? hn::Add(a, b) : hn::Mul(a, b), values + i);
  });
}

void pointwise(const Pointwise& map, const Context& context) {
  const int64_t threads = useful_threads(context, 12.0 * map.rows * map.width);
  const Split rows = split_evenly(map.rows, map.rows, 1, threads);
  parallel_for(context, threads, rows.parts, [&](int64_t task) { map_rows(map, rows[task]); });
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
