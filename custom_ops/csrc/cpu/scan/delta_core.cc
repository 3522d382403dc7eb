// A chunk costs each head two large GEMMs, with SIMD lanes along value_dim: the queries and keys
// read the old state, and the corrected values are added to it. FMA throughput bounds both. In
// between, forward substitution finds the corrected values, which is stable when keys repeat.
//
// Every decay is a running product of factors that are at most one, so no gate can overflow.
#include "cpu/scan/delta_core.h"

#include <cmath>

#include "cpu/gemm/matmul.h"
#include "cpu/simd/math.h"
#include "cpu/simd/transpose.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

DeltaChunk::DeltaChunk(int64_t capacity, int64_t key_dim, int64_t value_dim)
    : v(capacity, value_dim),
      key_dim_(key_dim),
      value_dim_(value_dim),
      operands_(2 * capacity, key_dim),
      decayed_(2 * capacity, key_dim),
      scores_(2 * capacity, capacity),
      mixing_(2 * capacity, capacity),
      results_(2 * capacity, value_dim),
      keys_transposed_(key_dim, capacity),
      keys_at_end_(capacity, key_dim),
      decay_(capacity),
      since_start_(capacity),
      until_end_(capacity),
      channel_decay_(key_dim),
      channel_total_(key_dim) {}

void DeltaChunk::correlate() {
  const Tile& keys = keys_transposed_;
  transpose_padded(key(0), key_pitch(), tokens_, key_dim_, keys[0], keys.pitch());
  multiply(2 * tokens_, tokens_, key_dim_, as_is(query(0), key_pitch()), keys[0], keys.pitch(),
           scores_[0], scores_.pitch());
  is_correlated_ = true;
}

// Fills the lower triangles of `mixing_`, with zeros to their right.
void DeltaChunk::weigh_scores(const float* g) {
  for (int64_t t = 0; t < tokens_; t += kLanes) store(exp(load(g + t)), &decay_[t]);
  float since_start = 1.0f;
  for (int64_t t = 0; t < tokens_; ++t) since_start_[t] = since_start *= decay_[t];

  for (int64_t column = 0; column < tokens_; column += kLanes) {
    const Vec position = hn::Iota(kTag, static_cast<float>(column));
    Vec carried = zeros();
    for (int64_t t = 0; t < tokens_; ++t) {
      const Vec now = splat(static_cast<float>(t));
      carried =
          hn::IfThenElse(hn::Lt(position, now), hn::Mul(carried, splat(decay_[t])), splat(1.0f));
      for (const int64_t row : {t, tokens_ + t}) {
        const Vec weighed = hn::Mul(carried, load(scores_[row] + column));
        store(hn::IfThenElseZero(hn::Le(position, now), weighed), mixing_[row] + column);
      }
    }
    store(carried, &until_end_[column]);
  }
}

// Fills `mixing_` as above, and `decayed_` and `keys_at_end_`. Each token decays the keys before
// it, and then takes its products with them.
void DeltaChunk::score_by_channel(const Tile& g) {
  fill(channel_decay_.data(), key_dim_, 1.0f);
  fill(channel_total_.data(), key_dim_, 0.0f);
  for (int64_t t = 0; t < tokens_; ++t) {
    for (int64_t c = 0; c < key_dim_; c += kLanes) {
      const Vec log_decay = load(g[t] + c), decay = exp(log_decay);
      for (int64_t j = 0; j < t; ++j) {
        store(hn::Mul(load(keys_at_end_[j] + c), decay), keys_at_end_[j] + c);
      }
      store(load(key(t) + c), keys_at_end_[t] + c);
      const Vec since_start = hn::Mul(load(&channel_decay_[c]), decay);
      store(since_start, &channel_decay_[c]);
      store(hn::Add(load(&channel_total_[c]), log_decay), &channel_total_[c]);
      for (const int64_t row : {t, tokens_ + t}) {
        store(hn::Mul(load(operands_[row] + c), since_start), decayed_[row] + c);
      }
    }
    fill(mixing_[t], tokens_, 0.0f);
    dot_rows(2, t + 1, key_dim_, query(t), tokens_ * key_pitch(), keys_at_end_[0],
             keys_at_end_.pitch(), mixing_[t], tokens_ * mixing_.pitch());
  }
}

// Turns the reads of the old state into y and u. Those reads are still to be multiplied by
// `since_start_`.
void DeltaChunk::solve_and_read(const float* beta) {
  constexpr int64_t kBand = 4;  // rows that are substituted in registers
  const int64_t pitch = results_.pitch();
  float* const u = results_[tokens_];
  for (int64_t first = 0; first < tokens_; first += kBand) {
    const int64_t rows = std::min(kBand, tokens_ - first);
    float* const band = u + first * pitch;
    const float* const weights = mixing_[tokens_ + first];
    multiply(rows, value_dim_, first, as_is(weights, mixing_.pitch()), u, pitch, band, pitch,
             {Onto::kScaledRows, &since_start_[first]});
    for (int64_t p = 0; p < value_dim_; p += kLanes) {
      Vec solved[kBand];
      SSMRT_UNROLL
      for (int64_t r = 0; r < kBand; ++r) {
        if (r == rows) break;
        Vec error = hn::Sub(load(v[first + r] + p), load(band + r * pitch + p));
        SSMRT_UNROLL
        for (int64_t j = 0; j < r; ++j) {
          error = hn::NegMulAdd(splat(weights[r * mixing_.pitch() + first + j]), solved[j], error);
        }
        solved[r] = hn::Mul(error, splat(beta[first + r]));
        store(solved[r], band + r * pitch + p);
      }
    }
  }
  constexpr int64_t kReadBand = 6;  // one register block; each band skips the zeros to its right
  for (int64_t first = 0; first < tokens_; first += kReadBand) {
    const int64_t end = std::min(tokens_, first + kReadBand);
    multiply(end - first, value_dim_, end, as_is(mixing_[first], mixing_.pitch()), u, pitch,
             results_[first], pitch, {Onto::kScaledRows, &since_start_[first]});
  }
}

void DeltaChunk::advance(float* state, const float* g, const float* beta) {
  const int64_t pitch = results_.pitch();
  if (!is_correlated_) correlate();
  weigh_scores(g);
  multiply(2 * tokens_, value_dim_, key_dim_, as_is(query(0), key_pitch()), state, pitch,
           results_[0], pitch);
  solve_and_read(beta);

  // The state's own decay compounds over the whole sequence, so it is rounded only once a chunk.
  float total = 0.0f;
  for (int64_t t = 0; t < tokens_; ++t) {
    total += g[t];
    scale(key(t), key_dim_, until_end_[t], keys_at_end_[t]);
  }
  const float decay = std::exp(total);
  multiply(key_dim_, value_dim_, tokens_, transposed(keys_at_end_[0], keys_at_end_.pitch()),
           results_[tokens_], pitch, state, pitch, {Onto::kScaled, &decay});
}

void DeltaChunk::advance_by_channel(float* state, const Tile& g, const float* beta) {
  const int64_t pitch = results_.pitch();
  score_by_channel(g);
  fill(since_start_.data(), tokens_, 1.0f);  // the decays are in the operands
  multiply(2 * tokens_, value_dim_, key_dim_, as_is(decayed_[0], decayed_.pitch()), state, pitch,
           results_[0], pitch);
  solve_and_read(beta);

  for (int64_t c = 0; c < key_dim_; c += kLanes) {
    store(exp(load(&channel_total_[c])), &channel_decay_[c]);
  }
  multiply(key_dim_, value_dim_, tokens_, transposed(keys_at_end_[0], keys_at_end_.pitch()),
           results_[tokens_], pitch, state, pitch, {Onto::kScaledRows, channel_decay_.data()});
}

DeltaStep::DeltaStep(int64_t key_dim, int64_t value_dim)
    : key_dim_(key_dim), value_dim_(value_dim), rows_(5, key_dim) {}

// Rows of the state never mix. kRows of them, `apart` from each other, are read with the key and
// the query together, and then rewritten while they are still in the L1 cache.
template <int kRows>
HWY_INLINE void DeltaStep::update_rows(int64_t first, int64_t apart, const float* v, float beta,
                                       float overlap, const float* from, float* to,
                                       float* y) const {
  const int64_t size = key_dim_, start = first * size, gap = apart * size;
  const float *k = key(), *d = decay(), *decayed_q = rows_[3], *decayed_k = rows_[4];
  Vec with_q[4] = {zeros(), zeros(), zeros(), zeros()};
  Vec with_k[4] = {zeros(), zeros(), zeros(), zeros()};
  for_each_vector(size, [&](int64_t c, int64_t count) SSMRT_INLINE_LAMBDA {
    const Vec query_part = load(decayed_q + c), key_part = load(decayed_k + c);
    SSMRT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      prefetch_stream(from + start + r * gap + c);
      const Vec old = load(from + start + r * gap + c, count);
      with_q[r] = hn::MulAdd(old, query_part, with_q[r]);
      with_k[r] = hn::MulAdd(old, key_part, with_k[r]);
    }
  });
  float read[4], recalled[4];
  store_lane_sums(with_q, read, 4);
  store_lane_sums(with_k, recalled, 4);

  Vec u[kRows];
  SSMRT_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const float corrected = beta * (v[first + r * apart] - recalled[r]);
    y[first + r * apart] = read[r] + overlap * corrected;
    u[r] = splat(corrected);
  }
  for_each_vector(size, [&](int64_t c, int64_t count) SSMRT_INLINE_LAMBDA {
    const Vec key_part = load(k + c), decay_part = load(d + c);
    Vec rows[kRows];
    SSMRT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      rows[r] = hn::Mul(load(from + start + r * gap + c, count), decay_part);
    }
    SSMRT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      store(hn::MulAdd(u[r], key_part, rows[r]), to + start + r * gap + c, count);
    }
  });
}

void DeltaStep::operator()(const float* v, float beta, const float* from, float* to,
                           float* y) const {
  if (from == nullptr) {
    std::fill_n(to, value_dim_ * key_dim_, 0.0f);
    from = to;
  }
  Vec products = zeros();
  for (int64_t c = 0; c < key_dim_; c += kLanes) {
    const Vec q = load(query() + c), k = load(key() + c), d = load(decay() + c);
    store(hn::Mul(q, d), rows_[3] + c);
    store(hn::Mul(k, d), rows_[4] + c);
    products = hn::MulAdd(q, k, products);
  }
  const float overlap = sum_lanes(products);
  // The state comes from memory, which a core reads faster as four streams than as one.
  const int64_t quarter = value_dim_ / 4;
  for (int64_t p = 0; p < quarter; ++p) update_rows<4>(p, quarter, v, beta, overlap, from, to, y);
  for (int64_t p = 4 * quarter; p < value_dim_; ++p) {
    update_rows<1>(p, 0, v, beta, overlap, from, to, y);
  }
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
