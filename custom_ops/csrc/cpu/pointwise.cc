// Elementwise steps of a compiled graph. A task owns whole rows, and works in blocks that fit L1.
#include "cpu/simd/activation.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/epilogue.h"
#include "cpu/tasks.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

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
  activate(epilogue.function, {values, 0}, {}, 1, count, values, 0);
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
