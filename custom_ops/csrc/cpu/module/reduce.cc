// Reduce and Softmax. SIMD lanes run along the reduced axis if that is contiguous, and otherwise
// along the inner axis. Memory bandwidth bounds Reduce, and the exponential bounds Softmax.
#include "ops/module/reduce.h"

#include <cmath>

#include "cpu/module/plane.h"
#include "cpu/simd/math.h"
#include "cpu/tasks.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kLinesTogether = kBundle * kLanes;  // of the inner axis

template <class Op>
bool has_lanes_along_length(const Op& op) {
  return op.inner == 1 || (op.x.strides[1] == 1 && op.length > 1);
}

// Calls body(outer, some of the inner axis) in parallel.
template <class Op, class Body>
void for_each_line(const Op& op, int64_t together, double cost, const Context& context,
                   const Body& body) {
  const int64_t blocks = ceil_div(op.inner, together), units = op.outer * blocks;
  const int64_t threads = useful_threads(context, cost * op.outer * op.length * op.inner);
  const Split split = split_evenly(units, units, 1, threads);
  parallel_for(context, threads, split.parts, [&](int64_t task) HWY_ATTR {
    const Range own = split[task];
    for (int64_t unit = own.begin; unit < own.end; ++unit) {
      body(unit / blocks, Range{unit % blocks, unit % blocks + 1}.scaled(together, op.inner));
    }
  });
}

// (length, inner) from `inner` on.
HWY_INLINE Plane lines_of(const Strided& tensor, int64_t outer, int64_t inner) {
  return plane_of(tensor, outer * tensor.strides[0] + inner * tensor.strides[2], tensor.strides[1],
                  tensor.strides[2]);
}

HWY_INLINE Plane flipped(const Plane& plane) {
  return {plane.data, plane.type, plane.column_step, plane.row_step};
}

template <Reduction kKind>
struct Reducer {
  static constexpr int64_t kChunk = 2048;  // elements that are summed before they join the total
  static constexpr bool kSums = kKind == Reduction::kSum || kKind == Reduction::kSumOfSquares;

  static HWY_INLINE Vec identity() {
    return splat(kSums ? 0 : kKind == Reduction::kMax ? -INFINITY : INFINITY);
  }
  // Extremes pass a NaN on.
  static HWY_INLINE Vec join(Vec a, Vec b) {
    if constexpr (kSums) return hn::Add(a, b);
    const auto wins = kKind == Reduction::kMax ? hn::Gt(a, b) : hn::Lt(a, b);
    return hn::IfThenElse(hn::Or(wins, hn::IsNaN(a)), a, b);
  }
  static HWY_INLINE Vec take(Vec total, Vec x) {
    return kKind == Reduction::kSumOfSquares ? hn::MulAdd(x, x, total) : join(total, x);
  }

  static float along(const Plane& line, int64_t length) {
    HWY_ALIGN float scratch[kChunk];
    Vec total = identity();
    for (int64_t first = 0; first < length; first += kChunk) {
      const int64_t count = std::min(kChunk, length - first);
      const float* x = view_plane(line.from(0, first), 1, count, scratch, 0).data;
      Vec even = identity(), odd = identity();
      int64_t i = 0;
      for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
        even = take(even, load(x + i));
        odd = take(odd, load(x + i + kLanes));
      }
      for (; i < count; i += kLanes)
        even = take(even, hn::LoadNOr(identity(), kTag, x + i, count - i));
      total = join(total, join(even, odd));
    }
    if constexpr (kSums) return sum_lanes(total);
    if (!hn::AllFalse(kTag, hn::IsNaN(total))) return NAN;
    return kKind == Reduction::kMax ? hn::ReduceMax(kTag, total) : hn::ReduceMin(kTag, total);
  }

  static void across(const Plane& lines, int64_t length, int64_t count, float* totals) {
    constexpr int64_t kRows = kChunk / kLinesTogether;
    HWY_ALIGN float scratch[kChunk];
    for (int64_t i = 0; i < count; i += kLanes) store(identity(), totals + i);
    for (int64_t first = 0; first < length; first += kRows) {
      const int64_t rows = std::min(kRows, length - first);
      const Matrix x = view_plane(lines.from(first, 0), rows, count, scratch, kLinesTogether);
      for_each_bundle(count, [&](auto vectors, int64_t c, int64_t lanes) SSMRT_INLINE_LAMBDA {
        constexpr int kCount = vectors;
        auto part = SSMRT_EACH(identity());
        for (int64_t r = 0; r < rows; ++r) {
          const auto values = load<kCount>(x.data + r * x.pitch + c, lanes);
          part = SSMRT_EACH(take(part[i], values[i]));
        }
        store(SSMRT_EACH(join(load(totals + c + i * kLanes), part[i])), totals + c);
      });
    }
  }

  static void lines(const Reduce& op, int64_t outer, Range inner) {
    const Plane x = lines_of(op.x, outer, inner.begin);
    HWY_ALIGN float totals[kLinesTogether] = {};
    if (has_lanes_along_length(op)) {
      for (int64_t i = 0; i < inner.size(); ++i)
        totals[i] = along(flipped(x.from(0, i)), op.length);
    } else {
      across(x, op.length, inner.size(), totals);
    }
    scale(totals, inner.size(), op.scale, totals);
    write_plane(totals, 0, 1, inner.size(),
                plane_of(op.y, 0, op.y.strides[0], op.y.strides[1]).from(outer, inner.begin));
  }
};

// Softmax in place on `count` vectors. They are one line if `is_one_line`, or else a line per lane.
void soften(float* values, int64_t count, bool is_one_line, bool is_log) {
  const int64_t size = count * kLanes;
  Vec top = splat(-INFINITY), sum = zeros();
  for (int64_t i = 0; i < size; i += kLanes) top = hn::Max(top, load(values + i));
  if (is_one_line) top = hn::MaxOfLanes(kTag, top);
  for_each_bundle(size, [&](auto vectors, int64_t at, int64_t) SSMRT_INLINE_LAMBDA {
    constexpr int kCount = vectors;
    const auto shifted = SSMRT_EACH(hn::Sub(load(values + at + i * kLanes), top));
    const auto weights = exp(shifted);
    SSMRT_UNROLL
    for (int i = 0; i < kCount; ++i) sum = hn::Add(sum, weights[i]);
    is_log ? store(shifted, values + at) : store(weights, values + at);
  });
  if (is_one_line) sum = hn::SumOfLanes(kTag, sum);
  Vec factor = hn::Div(splat(1.0f), sum), shift = zeros();
  if (is_log) {
    HWY_ALIGN float sums[kLanes];
    store(sum, sums);
    for (int64_t i = 0; i < (is_one_line ? 1 : kLanes); ++i) sums[i] = -std::log(sums[i]);
    factor = splat(1.0f);
    shift = is_one_line ? splat(sums[0]) : load(sums);
  }
  for (int64_t i = 0; i < size; i += kLanes)
    store(hn::MulAdd(load(values + i), factor, shift), values + i);
}

void soften_lines(const Softmax& op, int64_t outer, Range inner) {
  const Plane x = lines_of(op.x, outer, inner.begin), y = lines_of(op.y, outer, inner.begin);
  if (has_lanes_along_length(op)) {
    const Buffer line(op.length + kLanes);
    read_plane(flipped(x), 1, op.length, line.data(), 0);
    store(splat(-INFINITY), &line[op.length]);
    soften(line.data(), ceil_div(op.length, kLanes), true, op.is_log);
    return write_plane(line.data(), 0, 1, op.length, flipped(y));
  }
  const Buffer lines(op.length * kLanes);
  read_plane(x, op.length, inner.size(), lines.data(), kLanes);
  soften(lines.data(), op.length, false, op.is_log);
  write_plane(lines.data(), kLanes, op.length, inner.size(), y);
}

}  // namespace

void reduce(const Reduce& op, const Context& context) {
  const auto lines = op.reduction == Reduction::kSum   ? Reducer<Reduction::kSum>::lines
                     : op.reduction == Reduction::kMax ? Reducer<Reduction::kMax>::lines
                     : op.reduction == Reduction::kMin ? Reducer<Reduction::kMin>::lines
                                                       : Reducer<Reduction::kSumOfSquares>::lines;
  for_each_line(op, kLinesTogether, 6, context,
                [&](int64_t outer, Range inner) { lines(op, outer, inner); });
}

void softmax(const Softmax& op, const Context& context) {
  for_each_line(op, has_lanes_along_length(op) ? 1 : kLanes, 30, context,
                [&](int64_t outer, Range inner) { soften_lines(op, outer, inner); });
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
