// A chunk costs each head three GEMMs, with SIMD lanes along head_dim: reading the old state,
// mixing the chunk's own tokens, and adding them to the state. FMA throughput bounds all three.
#include "cpu/scan/ssd_core.h"

#include <cmath>

#include "cpu/gemm/matmul.h"
#include "cpu/simd/math.h"
#include "cpu/simd/transpose.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

SsdStates::SsdStates(int64_t heads, int64_t head_dim, int64_t d_state)
    : heads_(heads), head_dim_(head_dim), d_state_(d_state), tile_(heads * d_state, head_dim) {}

void SsdStates::read(const float* state) {
  if (state == nullptr) return fill(tile_[0], heads_ * d_state_ * pitch(), 0.0f);
  for (int64_t h = 0; h < heads_; ++h) {
    transpose_padded(state + h * head_dim_ * d_state_, d_state_, head_dim_, d_state_, (*this)[h],
                     pitch());
  }
}

void SsdStates::write(float* state) const {
  for (int64_t h = 0; h < heads_; ++h) {
    transpose((*this)[h], pitch(), d_state_, head_dim_, state + h * head_dim_ * d_state_, d_state_);
  }
}

SsdChunk::SsdChunk(int64_t capacity, int64_t rank, int64_t head_dim, int64_t d_state)
    : b(capacity * rank, d_state),
      c(capacity * rank, d_state),
      x(capacity * rank, head_dim),
      y(capacity * rank, head_dim),
      rank_(rank),
      head_dim_(head_dim),
      d_state_(d_state),
      b_transposed_(d_state, capacity * rank),
      scores_(capacity * rank, capacity * rank),
      mixing_(capacity * rank, capacity * rank),
      weighted_x_(capacity * rank, head_dim),
      decay_(capacity),
      since_start_(capacity * rank),
      until_end_(capacity * rank) {}

// Computes the lower triangle of scores = c b^T.
void SsdChunk::correlate(int64_t tokens) {
  tokens_ = tokens;
  const int64_t rows = tokens * rank_;
  transpose_padded(b[0], b.pitch(), rows, d_state_, b_transposed_[0], b_transposed_.pitch());
  for (int64_t row = 0; row < rows; row += kLanes) {
    const int64_t end = std::min(rows, row + kLanes);
    multiply(end - row, round_up(end, rank_), d_state_, as_is(c[row], c.pitch()), b_transposed_[0],
             b_transposed_.pitch(), scores_[row], scores_.pitch());
  }
}

// mixing = scores times the decay and weight between each pair of tokens. The decays are running
// products. Differences of summed logarithms would lose the slow decays that follow a strong one.
void SsdChunk::weigh_scores(const float* a, const float* w, const float* g) {
  const int64_t tokens = tokens_, rank = rank_, rows = tokens * rank;
  for (int64_t t = 0; t < tokens; t += kLanes) store(exp(load(a + t)), &decay_[t]);

  float since_start = 1.0f;
  for (int64_t t = 0; t < tokens; ++t) {
    since_start *= decay_[t];
    for (int64_t r = 0; r < rank; ++r) since_start_[t * rank + r] = since_start;
  }

  for (int64_t column = 0; column < rows; column += kLanes) {
    const int64_t first = column / rank;
    for (int64_t row = 0; row < first * rank; ++row) store(zeros(), mixing_[row] + column);
    // Token t's own rows are the lanes where 0 <= position < rank.
    Vec position = hn::Iota(kTag, static_cast<float>(column - first * rank));
    const Vec width = splat(static_cast<float>(rank));
    Vec carried = zeros();
    for (int64_t t = first; t < tokens; ++t, position = hn::Sub(position, width)) {
      const auto earlier = hn::Lt(position, zeros());
      const auto reached = hn::Lt(position, width);
      carried = hn::Mul(carried, splat(decay_[t]));
      const Vec weight = hn::IfThenElse(earlier, carried, splat(g[t]));
      for (int64_t row = t * rank; row < (t + 1) * rank; ++row) {
        store(hn::IfThenElseZero(reached, hn::Mul(weight, load(scores_[row] + column))),
              mixing_[row] + column);
      }
      carried = hn::IfThenElse(earlier, carried, splat(w[t]));
    }
    store(carried, &until_end_[column]);
  }
}

void SsdChunk::advance(float* state, const float* a, const float* w, const float* g) {
  const int64_t rows = tokens_ * rank_, pitch = x.pitch();
  weigh_scores(a, w, g);

  multiply(rows, head_dim_, d_state_, as_is(c[0], c.pitch()), state, pitch, y[0], pitch);
  constexpr int64_t kBand = 12;  // two register blocks; each band skips the zeros to its right
  for (int64_t row = 0; row < rows; row += kBand) {
    const int64_t end = std::min(rows, row + kBand);
    multiply(end - row, head_dim_, round_up(end, rank_), as_is(mixing_[row], mixing_.pitch()), x[0],
             pitch, y[row], pitch, {Onto::kScaledRows, &since_start_[row]});
  }

  for (int64_t row = 0; row < rows; ++row)
    scale(x[row], head_dim_, until_end_[row], weighted_x_[row]);
  // The state's own decay compounds over the whole sequence, so it is rounded only once a chunk.
  float total = 0.0f;
  for (int64_t t = 0; t < tokens_; ++t) total += a[t];
  const float decay = std::exp(total);
  multiply(d_state_, head_dim_, rows, transposed(b[0], b.pitch()), weighted_x_[0], pitch, state,
           pitch, {Onto::kScaled, &decay});
}

namespace {

// Updates kRows rows of the state, `apart` from each other, and reads them with the first row of c.
// kTerms is 0 when the count is known only at run time.
template <int kTerms, int kRows>
HWY_INLINE void step_rows(const SsdStep& s, int64_t p, int64_t apart, Vec decay, const float* from,
                          float* to) {
  const int64_t terms = kTerms > 0 ? kTerms : s.terms, d_state = s.d_state;
  const int64_t x_pitch = s.x.pitch(), b_pitch = s.b.pitch();
  const float *x = s.x[0] + p, *b = s.b[0], *c = s.c[0];
  Vec sums[4] = {zeros(), zeros(), zeros(), zeros()};
  const auto update = [&](int64_t n, int64_t count) SSMRT_INLINE_LAMBDA {
    Vec rows[kRows];
    SSMRT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      prefetch_stream(from + (p + r * apart) * d_state + n);
      rows[r] = hn::Mul(decay, load(from + (p + r * apart) * d_state + n, count));
    }
    for (int64_t i = 0; i < terms; ++i) {
      const Vec across = load(b + i * b_pitch + n);
      SSMRT_UNROLL
      for (int r = 0; r < kRows; ++r) {
        rows[r] = hn::MulAdd(splat(x[i * x_pitch + r * apart]), across, rows[r]);
      }
    }
    const Vec reader = load(c + n);
    SSMRT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      store(rows[r], to + (p + r * apart) * d_state + n, count);
      sums[r] = hn::MulAdd(rows[r], reader, sums[r]);
    }
  };
  for_each_vector(d_state, update);
  float outputs[4];
  store_lane_sums(sums, outputs, 4);
  SSMRT_UNROLL
  for (int r = 0; r < kRows; ++r) s.y[0][p + r * apart] = outputs[r];
}

}  // namespace

void SsdStep::operator()(float decay, const float* from, float* to) const {
  if (from == nullptr) {
    std::fill_n(to, head_dim * d_state, 0.0f);
    from = to;
  }
  // The state comes from memory, which a core reads faster as four streams than as one.
  const int64_t quarter = head_dim / 4;
  const Vec factor = splat(decay);
  for (int64_t p = 0; p < quarter; ++p) {
    terms == 1 ? step_rows<1, 4>(*this, p, quarter, factor, from, to)
               : step_rows<0, 4>(*this, p, quarter, factor, from, to);
  }
  for (int64_t p = 4 * quarter; p < head_dim; ++p) step_rows<0, 1>(*this, p, 0, factor, from, to);
  if (rank > 1)
    dot_rows(rank - 1, head_dim, d_state, c[1], c.pitch(), to, d_state, y[1], y.pitch());
}

void SsdStep::read(const float* state) const {
  const int64_t quarter = ceil_div(head_dim, 4);
  const float* const reader = c[0];
  fill(y[0], head_dim, 0.0f);
  for (int64_t p = 0; p < quarter; ++p) {
    int64_t rows[4];  // past the end, the last one again
    for (int r = 0; r < 4; ++r) rows[r] = std::min(p + r * quarter, head_dim - 1);
    Vec sums[4] = {zeros(), zeros(), zeros(), zeros()};
    for_each_vector(d_state, [&](int64_t n, int64_t count) SSMRT_INLINE_LAMBDA {
      SSMRT_UNROLL
      for (int r = 0; r < 4; ++r) {
        const float* at = state + rows[r] * d_state + n;
        prefetch_stream(at);
        sums[r] = hn::MulAdd(load(at, count), load(reader + n), sums[r]);
      }
    });
    float outputs[4];
    store_lane_sums(sums, outputs, 4);
    for (int r = 0; r < 4; ++r) y[0][rows[r]] = outputs[r];
  }
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
