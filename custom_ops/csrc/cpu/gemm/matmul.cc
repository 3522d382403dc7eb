// The GEMM microkernels. Both keep a block of the output in registers over all of K. `multiply`
// holds 6 rows of a panel, and FMA throughput bounds it. `dot_rows` holds 4 columns of 2 rows, and
// reading `right` once bounds it.
#include "cpu/gemm/matmul.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

struct Product {
  int64_t depth;
  LeftMatrix left;
  const float* right;
  int64_t right_pitch;
  float* out;
  int64_t out_pitch;
  Onto onto;
};

template <int kRows, int kVectors>
HWY_NOINLINE void multiply_block(const Product& p, int64_t row, int64_t column) {
  const int64_t row_step = p.left.row_step, out_pitch = p.out_pitch;
  float* out = p.out + row * out_pitch + column;

  Vec sums[kRows][kVectors];
  if (p.onto.kind == Onto::kNothing) {
    SSMRT_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = zeros();
  } else if (p.onto.kind == Onto::kScaledColumns) {
    SSMRT_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      const int r = i / kVectors, v = i % kVectors;
      sums[r][v] = hn::Mul(load(out + r * out_pitch + v * kLanes),
                           load(p.onto.factors + column + v * kLanes));
    }
  } else {
    static constexpr float kOne = 1.0f;
    const float* factors = p.onto.kind == Onto::kOld ? &kOne : p.onto.factors;
    const int64_t step = p.onto.kind == Onto::kScaledRows;
    SSMRT_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      const int r = i / kVectors, v = i % kVectors;
      sums[r][v] =
          hn::Mul(load(out + r * out_pitch + v * kLanes), splat(factors[(row + r) * step]));
    }
  }

  const float* left = p.left.data + row * row_step;
  const float* right = p.right + column;
  for (int64_t k = p.depth; k > 0; --k, left += p.left.column_step, right += p.right_pitch) {
    Vec across[kVectors];
    SSMRT_UNROLL
    for (int v = 0; v < kVectors; ++v) across[v] = load(right + v * kLanes);
    SSMRT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vec factor = splat(left[r * row_step]);
      SSMRT_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = hn::MulAdd(factor, across[v], sums[r][v]);
    }
  }

  SSMRT_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    const int r = i / kVectors, v = i % kVectors;
    store(sums[r][v], out + r * out_pitch + v * kLanes);
  }
}

template <int kVectors>
void multiply_panel(const Product& p, int64_t rows, int64_t column) {
  constexpr int kTallest = kVectors * kLanes == kPanel ? 6 : 8;
  int64_t row = 0;
  // Eight rows go faster as 4 + 4 than as 6 + 2.
  for (; rows - row >= kTallest && (kTallest == 8 || rows - row != 8); row += kTallest) {
    multiply_block<kTallest, kVectors>(p, row, column);
  }
  for (; rows - row >= 4; row += 4) multiply_block<4, kVectors>(p, row, column);
  for (; rows - row >= 2; row += 2) multiply_block<2, kVectors>(p, row, column);
  if (row < rows) multiply_block<1, kVectors>(p, row, column);
}

// Covers the columns from `column` on with the widest panels that fit.
template <int kVectors>
void multiply_panels(const Product& p, int64_t rows, int64_t columns, int64_t column) {
  for (; column + kVectors * kLanes <= columns; column += kVectors * kLanes) {
    multiply_panel<kVectors>(p, rows, column);
  }
  if constexpr (kVectors > 1) multiply_panels<kVectors - 1>(p, rows, columns, column);
}

// `columns` is at most 4. If there are fewer, the last one is computed again in their place.
template <int kRows>
HWY_INLINE void dot_block(int64_t columns, int64_t depth, const float* left, int64_t left_pitch,
                          const float* right, int64_t right_pitch, float* out, int64_t out_pitch) {
  const float* column[4];
  Vec sums[kRows][4];
  SSMRT_UNROLL
  for (int c = 0; c < 4; ++c) {
    column[c] = right + std::min<int64_t>(c, columns - 1) * right_pitch;
    SSMRT_UNROLL
    for (int r = 0; r < kRows; ++r) sums[r][c] = zeros();
  }
  const auto accumulate = [&](int64_t k, int64_t count) SSMRT_INLINE_LAMBDA {
    Vec rows[kRows];
    SSMRT_UNROLL
    for (int r = 0; r < kRows; ++r) rows[r] = load(left + r * left_pitch + k, count);
    SSMRT_UNROLL
    for (int c = 0; c < 4; ++c) {
      const Vec across = load(column[c] + k, count);
      SSMRT_UNROLL
      for (int r = 0; r < kRows; ++r) sums[r][c] = hn::MulAdd(rows[r], across, sums[r][c]);
    }
  };
  for_each_vector(depth, accumulate);
  SSMRT_UNROLL
  for (int r = 0; r < kRows; ++r) store_lane_sums(sums[r], out + r * out_pitch, columns);
}

}  // namespace

void multiply(int64_t rows, int64_t columns, int64_t depth, LeftMatrix left, const float* right,
              int64_t right_pitch, float* out, int64_t out_pitch, Onto onto) {
  const Product product{depth, left, right, right_pitch, out, out_pitch, onto};
  multiply_panels<kPanel / kLanes>(product, rows, padded(columns), 0);
}

void dot_rows(int64_t rows, int64_t columns, int64_t depth, const float* left, int64_t left_pitch,
              const float* right, int64_t right_pitch, float* out, int64_t out_pitch) {
  for (int64_t c = 0; c < columns; c += 4) {
    const int64_t count = std::min<int64_t>(4, columns - c);
    const float* across = right + c * right_pitch;
    int64_t r = 0;
    for (; r + 2 <= rows; r += 2) {
      dot_block<2>(count, depth, left + r * left_pitch, left_pitch, across, right_pitch,
                   out + r * out_pitch + c, out_pitch);
    }
    if (r < rows) {
      dot_block<1>(count, depth, left + r * left_pitch, left_pitch, across, right_pitch,
                   out + r * out_pitch + c, out_pitch);
    }
  }
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
