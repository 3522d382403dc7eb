// Interpolate, with SIMD lanes along the inner axis. Without one, it sums single elements. Memory
// bandwidth bounds it.
#include "ops/module/interpolate.h"

#include "cpu/module/plane.h"
#include "cpu/tasks.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

// A line is one output's elements along the inner axis.
void interpolate_lines(const Interpolate& op, Range lines) {
  const int64_t *from = op.x.strides, *to = op.y.strides;
  const Buffer converted(op.inner), totals(op.inner);
  for (int64_t line = lines.begin; line < lines.end; ++line) {
    const int64_t outer = line / op.count, i = line % op.count;
    for (int64_t tap = 0; tap < op.taps; ++tap) {
      const int64_t first = outer * from[0] + op.indices[i * op.taps + tap] * from[1];
      const float* x =
          view_plane(plane_of(op.x, first, 0, from[2]), 1, op.inner, converted.data(), 0).data;
      const Vec weight = splat(op.weights[i * op.taps + tap]);
      for_each_vector(op.inner, [&](int64_t j, int64_t lanes) SSMRT_INLINE_LAMBDA {
        const Vec before = tap ? load(totals.data() + j) : splat(0);
        store(hn::MulAdd(weight, load(x + j, lanes), before), totals.data() + j);
      });
    }
    write_plane(totals.data(), 0, 1, op.inner, plane_of(op.y, outer * to[0] + i * to[1], 0, to[2]));
  }
}

// A signal is all the elements along the middle axis.
void interpolate_signals(const Interpolate& op, Range signals) {
  const int64_t *from = op.x.strides, *to = op.y.strides;
  const Buffer converted(op.length), totals(op.count);
  for (int64_t signal = signals.begin; signal < signals.end; ++signal) {
    const int64_t outer = signal / op.inner, j = signal % op.inner;
    const Plane source = plane_of(op.x, outer * from[0] + j * from[2], 0, from[1]);
    const float* x = view_plane(source, 1, op.length, converted.data(), 0).data;
    for (int64_t i = 0, at = 0; i < op.count; ++i) {
      float total = 0;
      for (int64_t tap = 0; tap < op.taps; ++tap, ++at) total += op.weights[at] * x[op.indices[at]];
      totals.data()[i] = total;
    }
    write_plane(totals.data(), 0, 1, op.count, plane_of(op.y, outer * to[0] + j * to[2], 0, to[1]));
  }
}

}  // namespace

void interpolate(const Interpolate& op, const Context& context) {
  const bool has_lines = op.inner >= 8;
  const int64_t units = op.outer * (has_lines ? op.count : op.inner);
  const int64_t threads = useful_threads(context, 8.0 * op.outer * op.count * op.inner * op.taps);
  const Split split = split_evenly(units, units, 1, threads);
  parallel_for(context, threads, split.parts, [&](int64_t task) {
    has_lines ? interpolate_lines(op, split[task]) : interpolate_signals(op, split[task]);
  });
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
