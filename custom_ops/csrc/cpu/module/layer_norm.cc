// LayerNorm takes a few rows through each of its three passes together, so that the latency of one
// row's sum across lanes hides behind the next row. The rows stay in the L1 cache.
#include "cpu/module/layer_norm.h"

#include <cmath>

#include "cpu/module/plane.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/epilogue.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kRowsTogether = 4, kStackWidth = 1024;

HWY_INLINE Plane rows_from(const Operand& operand, int64_t row) {
  return Plane{operand.data, operand.type, operand.stride, 1}.from(row, 0);
}

// For each row, the sum of term(row, values, lanes) over its vectors. Missing rows repeat the last.
template <class Term>
HWY_INLINE void sum_rows(Matrix x, int64_t rows, int64_t width, float* sums, const Term& term) {
  const float* row[kRowsTogether];
  Vec totals[kRowsTogether];
  SSMRT_UNROLL
  for (int r = 0; r < kRowsTogether; ++r) {
    row[r] = x.data + std::min<int64_t>(r, rows - 1) * x.pitch;
    totals[r] = zeros();
  }
  for_each_vector(width, [&](int64_t i, int64_t lanes) SSMRT_INLINE_LAMBDA {
    SSMRT_UNROLL
    for (int r = 0; r < kRowsTogether; ++r)
      totals[r] = term(r, load(row[r] + i, lanes), lanes, totals[r]);
  });
  store_lane_sums(totals, sums, kRowsTogether);
}

void standardise(const LayerNorm& op, Matrix x, int64_t rows, float* out, int64_t out_pitch) {
  const int64_t width = op.width;
  const float share = 1.0f / static_cast<float>(width);
  float means[kRowsTogether] = {}, squares[kRowsTogether];
  if (op.subtracts_mean) {
    sum_rows(x, rows, width, means, [](int, Vec value, int64_t, Vec sum) SSMRT_INLINE_LAMBDA {
      return hn::Add(sum, value);
    });
    for (float& mean : means) mean /= static_cast<float>(width);
  }
  sum_rows(x, rows, width, squares,
           [&](int r, Vec value, int64_t lanes, Vec sum) SSMRT_INLINE_LAMBDA {
             Vec centred = hn::Sub(value, splat(means[r]));
             if (lanes < kLanes) centred = hn::IfThenElseZero(hn::FirstN(kTag, lanes), centred);
             return hn::MulAdd(centred, centred, sum);
           });
  const float *weight = op.weight, *bias = op.bias;
  for (int64_t r = 0; r < rows; ++r, out += out_pitch) {
    const Vec mean = splat(means[r]), factor = splat(1 / std::sqrt(squares[r] * share + op.eps));
    const float* row = x.data + r * x.pitch;
    for_each_vector(width, [&](int64_t i, int64_t lanes) SSMRT_INLINE_LAMBDA {
      const Vec value = hn::Mul(hn::Sub(load(row + i, lanes), mean), factor);
      store(hn::MulAdd(value, load_or(weight, i, lanes, 1), load_or(bias, i, lanes, 0)), out + i,
            lanes);
    });
  }
}

}  // namespace

void normalise_rows(const LayerNorm& op, Range rows, Matrix given) {
  const int64_t width = op.width, pitch = padded(width), size = kRowsTogether * pitch;
  alignas(kLineBytes) float on_stack[2 * kRowsTogether * kStackWidth];
  const Buffer on_heap(width > kStackWidth ? 2 * size : 0);
  float *values = width > kStackWidth ? on_heap.data() : on_stack, *others = values + size;
  const bool is_plain = op.function == Function::kNone && !op.gate.data;

  for (int64_t row = rows.begin; row < rows.end; row += kRowsTogether) {
    const int64_t count = std::min(kRowsTogether, rows.end - row);
    Matrix x = given.data ? Matrix{given.data + (row - rows.begin) * given.pitch, given.pitch}
                          : view_plane(rows_from(op.x, row), count, width, values, pitch);
    if (op.residual.data) {
      const Matrix residual = view_plane(rows_from(op.residual, row), count, width, others, pitch);
      for (int64_t r = 0; r < count; ++r) {
        const float *a = x.data + r * x.pitch, *b = residual.data + r * residual.pitch;
        for_each_vector(width, [&](int64_t i, int64_t lanes) SSMRT_INLINE_LAMBDA {
          store(hn::Add(load(a + i, lanes), load(b + i, lanes)), values + r * pitch + i);
        });
      }
      x = {values, pitch};
    }
    if (op.sum.data) write_plane(x.data, x.pitch, count, width, rows_from(op.sum, row));

    const Plane y = rows_from(op.y, row);
    if (is_plain && y.has_fp32_rows()) {
      standardise(op, x, count, y.floats(), y.row_step);
      continue;
    }
    standardise(op, x, count, values, pitch);
    if (op.gate.data) {
      read_plane(rows_from(op.gate, row), count, width, others, pitch);
      evaluate({op.gate_function}, others, nullptr, count * pitch);
    }
    evaluate({op.function, 1, op.gate.data ? Combine::kMultiply : Combine::kNone}, values, others,
             count * pitch);
    write_plane(values, pitch, count, width, y);
  }
}

void layer_norm(const LayerNorm& op, const Context& context) {
  const int64_t threads = useful_threads(context, 16.0 * op.rows * op.width);
  const Split rows = split_evenly(op.rows, (1 << 16) / std::max<int64_t>(op.width, 1), 1, threads);
  parallel_for(context, threads, rows.parts, [&](int64_t task) { normalise_rows(op, rows[task]); });
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
