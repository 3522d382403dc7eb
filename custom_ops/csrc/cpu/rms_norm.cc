// A task owns whole tokens. Each group is read once into the L1 cache, where the
// statistics and the output are computed, so memory bounds the kernel.
#include <cmath>

#include "cpu/simd/convert.h"
#include "cpu/simd/math.h"
#include "cpu/tasks.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

// Centres `count` values in scratch, whose last vector is padded with zeros before and after.
void subtract_mean(float* values, int64_t count) {
  Vec sum = zeros();
  for (int64_t i = 0; i < count; i += kLanes) sum = hn::Add(sum, load(values + i));
  const Vec mean = splat(sum_lanes(sum) / static_cast<float>(count));
  for (int64_t i = 0; i < count; i += kLanes) {
    store(hn::Sub(load(values + i), mean), values + i, count - i);
  }
}

float mean_square(const float* values, int64_t count) {
  Vec sums[4] = {zeros(), zeros(), zeros(), zeros()};
  int64_t i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    SSMRT_UNROLL
    for (int v = 0; v < 4; ++v) {
      const Vec value = load(values + i + v * kLanes);
      sums[v] = hn::MulAdd(value, value, sums[v]);
    }
  }
  for (; i < count; i += kLanes) sums[0] = hn::MulAdd(load(values + i), load(values + i), sums[0]);
  const Vec sum = hn::Add(hn::Add(sums[0], sums[1]), hn::Add(sums[2], sums[3]));
  return sum_lanes(sum) / static_cast<float>(count);
}

void normalise_tokens(const RmsNorm op, Range tokens) {
  const Input x(op.type, op.x), gate(op.type, op.gate);
  const Output y(op.type, op.y, op.width);
  const int64_t size = op.group_size;
  const Tile scratch(2, size);
  float* const values = scratch[0];
  const bool gate_first = gate && !op.norm_before_gate, gate_last = gate && op.norm_before_gate;

  for (int64_t t = tokens.begin; t < tokens.end; ++t) {
    for (int64_t first = 0; first < op.width; first += size) {
      const float* in = x.view(t, first, size, values);
      const float* z = gate ? gate.view(t, first, size, scratch[1]) : nullptr;
      const int64_t at = t * op.width + first;
      for_each_bundle(size, [&](auto vectors, int64_t c, int64_t lanes) SSMRT_INLINE_LAMBDA {
        constexpr int kCount = vectors;
        auto value = load<kCount>(in + c, lanes);
        if (op.residual) {
          const auto residual = load<kCount>(op.residual + at + c, lanes);
          value = SSMRT_EACH(hn::Add(value[i], residual[i]));
          store(value, op.sum + at + c, lanes);
        }
        if (gate_first) value = gated(value, z + c, lanes);
        store(value, values + c);
      });

      if (op.subtract_mean) subtract_mean(values, size);
      const Vec scale = splat(1.0f / std::sqrt(mean_square(values, size) + op.eps));

      float* out = y.place(t, first, values);
      for_each_bundle(size, [&](auto vectors, int64_t c, int64_t lanes) SSMRT_INLINE_LAMBDA {
        constexpr int kCount = vectors;
        const auto weight = load_or<kCount>(op.weight, first + c, lanes, 1.0f);
        const auto bias = load_or<kCount>(op.bias, first + c, lanes, 0.0f);
        auto value = SSMRT_EACH(
            hn::MulAdd(hn::Mul(load(values + c + i * kLanes), scale), weight[i], bias[i]));
        if (gate_last) value = gated(value, z + c, lanes);
        store(value, out + c, lanes);
      });
      y.commit(t, first, size, out);
    }
  }
}

}  // namespace

void rms_norm(const RmsNorm& op, const Context& context) {
  const int64_t threads = useful_threads(context, 12.0 * op.tokens * op.width);
  const Split tokens = split_evenly(op.tokens, (1 << 16) / op.width, 1, threads);
  parallel_for(context, threads, tokens.parts,
               [&](int64_t task) { normalise_tokens(op, tokens[task]); });
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
