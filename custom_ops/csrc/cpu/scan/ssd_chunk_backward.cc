// A head's chunk costs four GEMMs with a state and two with the matrix of token pairs. The gradient
// of the scores c b^T is summed over the heads before it is multiplied by b and c.
#include "cpu/scan/ssd_chunk_backward.h"

#include <cmath>

#include "cpu/gemm/matmul.h"
#include "cpu/simd/math.h"
#include "cpu/simd/transpose.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

// out = onto + left * right, where `right` and `out` are whole tiles.
void multiply_tiles(int64_t rows, int64_t columns, int64_t depth, LeftMatrix left,
                    const Tile& right, const Tile& out, Onto onto = {}) {
  multiply(rows, columns, depth, left, right[0], right.pitch(), out[0], out.pitch(), onto);
}

void transpose_tile(const Tile& from, int64_t rows, int64_t columns, const Tile& to) {
  transpose_padded(from[0], from.pitch(), rows, columns, to[0], to.pitch());
}

}  // namespace

// The decays are running products, as in the forward pass.
void SsdChunkBackward::weigh(int64_t tokens, const float* steps, float A) {
  tokens_ = tokens;
  steps_ = steps;
  for (int64_t t = 0; t < tokens; t += kLanes) {
    store(exp(hn::Mul(load(steps + t), splat(A))), &token_decays_[t]);
  }
  for (const Buffer* padded : {&since_start_, &until_end_, &carried_}) {
    fill(padded->data(), tokens, 0.0f);
  }
  float since_start = 1.0f, until_end = 1.0f, total = 0.0f;
  for (int64_t t = 0, back = tokens - 1; t < tokens; ++t, --back) {
    since_start_[t] = since_start *= token_decays_[t];
    until_end_[back] = until_end;
    carried_[back] = until_end * steps[back];
    until_end *= token_decays_[back];
    total += steps[t] * A;
  }
  decay_ = std::exp(total);
}

void SsdChunkBackward::advance(float* state) const {
  for (int64_t t = 0; t < tokens_; ++t) scale(x[t], head_dim_, carried_[t], scaled_[t]);
  multiply(d_state_, head_dim_, tokens_, transposed(b[0], b.pitch()), scaled_[0], x.pitch(), state,
           x.pitch(), {Onto::kScaled, &decay_});
}

void SsdChunkBackward::begin(int64_t tokens) {
  tokens_ = tokens;
  transpose_tile(b, tokens, d_state_, b_columns_);
  transpose_tile(c, tokens, d_state_, c_columns_);
  multiply_tiles(tokens, tokens, d_state_, as_is(c[0], c.pitch()), b_columns_, scores_);
  fill(scores_gradient_[0], tokens * scores_gradient_.pitch(), 0.0f);
  fill(b_gradient_columns_[0], d_state_ * b_gradient_columns_.pitch(), 0.0f);
  fill(c_gradient_columns_[0], d_state_ * c_gradient_columns_.pitch(), 0.0f);
}

void SsdChunkBackward::mix() const {
  for (int64_t j = 0; j < tokens_; j += kLanes) {
    const Vec columns = hn::Iota(kTag, static_cast<float>(j)), steps = load(steps_ + j);
    Vec decays = zeros();
    for (int64_t i = 0; i < tokens_; ++i) {
      decays = hn::IfThenElse(hn::Eq(columns, splat(static_cast<float>(i))), splat(1.0f),
                              hn::Mul(decays, splat(token_decays_[i])));
      store(decays, decays_[i] + j);
      store(hn::Mul(hn::Mul(decays, steps), load(scores_[i] + j)), mixing_[i] + j);
    }
  }
}

void SsdChunkBackward::recompute(const float* state) const {
  multiply(tokens_, head_dim_, d_state_, as_is(c[0], c.pitch()), state, x.pitch(), y[0], y.pitch());
  multiply_tiles(tokens_, head_dim_, tokens_, as_is(mixing_[0], mixing_.pitch()), x, y,
                 {Onto::kScaledRows, since_start_.data()});
}

// With u_t = state * rows_t: gradient_t += factors_t u_t, and dots_t = u_t . partner_t.
void SsdChunkBackward::add_state_terms(const float* state, const Tile& rows, const Tile& partner,
                                       const float* factors, const Tile& gradient,
                                       float* dots) const {
  multiply_tiles(d_state_, tokens_, head_dim_, as_is(state, x.pitch()), rows, product_);
  const int64_t d_state = d_state_, pitch = product_.pitch();
  for (int64_t t = 0; t < tokens_; t += kLanes) {
    const float *products = product_[0] + t, *partners = partner[0] + t;
    float* sums = gradient[0] + t;
    const Vec factor = load(factors + t);
    Vec dot = zeros();
    for (int64_t at = 0; at < d_state * pitch; at += pitch) {
      const Vec u = load(products + at);
      dot = hn::MulAdd(u, load(partners + at), dot);
      store(hn::MulAdd(u, factor, load(sums + at)), sums + at);
    }
    store(dot, dots + t);
  }
}

// Token k's decay lies on every path from a token before k, or from the old state, to a token from
// k on, or to the new state. Only those paths are added, so nothing has to cancel.
void SsdChunkBackward::add_pair_terms(float through_state) const {
  for (int64_t k = tokens_ - 1; k >= 0; --k) {
    exponent_gradient[k] = through_state += since_start_[k] * read_[k];
  }
  for (int64_t j = 0; j < tokens_; j += kLanes) {
    const Vec columns = hn::Iota(kTag, static_cast<float>(j)), steps = load(steps_ + j);
    Vec paths = hn::Mul(load(&until_end_[j]), load(&written_[j]));
    for (int64_t k = tokens_ - 1; k >= j; --k) {
      const Vec decayed = hn::Mul(load(mixing_gradient_[k] + j), load(decays_[k] + j));
      store(hn::MulAdd(decayed, steps, load(scores_gradient_[k] + j)), scores_gradient_[k] + j);
      paths = hn::MulAdd(decayed, load(scores_[k] + j), paths);
      const auto earlier = hn::Lt(columns, splat(static_cast<float>(k)));
      exponent_gradient[k] += sum_lanes(hn::IfThenElseZero(earlier, hn::Mul(paths, steps)));
    }
    store(paths, &weight_gradient[j]);
  }
}

void SsdChunkBackward::backward(const float* state, float* state_gradient) const {
  const int64_t pitch = x.pitch();
  multiply(tokens_, head_dim_, d_state_, as_is(b[0], b.pitch()), state_gradient, pitch,
           x_gradient[0], pitch);
  multiply_tiles(tokens_, head_dim_, tokens_, transposed(mixing_[0], mixing_.pitch()), y_gradient,
                 x_gradient, {Onto::kScaledRows, carried_.data()});

  transpose_tile(x, tokens_, head_dim_, x_columns_);
  transpose_tile(y_gradient, tokens_, head_dim_, y_gradient_columns_);
  add_state_terms(state_gradient, x_columns_, b_columns_, carried_.data(), b_gradient_columns_,
                  written_.data());
  add_state_terms(state, y_gradient_columns_, c_columns_, since_start_.data(), c_gradient_columns_,
                  read_.data());
  multiply_tiles(tokens_, tokens_, head_dim_, as_is(y_gradient[0], pitch), x_columns_,
                 mixing_gradient_);

  Vec overlap = zeros();
  for (int64_t n = 0; n < d_state_; ++n) {
    Vec row = zeros();
    for (int64_t at = n * pitch; at < n * pitch + head_dim_; at += kLanes) {
      row = hn::MulAdd(load(state + at), load(state_gradient + at), row);
    }
    overlap = hn::Add(overlap, row);
  }
  add_pair_terms(decay_ * sum_lanes(overlap));

  for (int64_t t = 0; t < tokens_; ++t) {
    scale(y_gradient[t], head_dim_, since_start_[t], scaled_[t]);
  }
  multiply(d_state_, head_dim_, tokens_, transposed(c[0], c.pitch()), scaled_[0], pitch,
           state_gradient, pitch, {Onto::kScaled, &decay_});
}

void SsdChunkBackward::end() const {
  const int64_t pitch = scores_gradient_.pitch();
  transpose_tile(b_gradient_columns_, d_state_, tokens_, b_gradient);
  transpose_tile(c_gradient_columns_, d_state_, tokens_, c_gradient);
  multiply_tiles(tokens_, d_state_, tokens_, transposed(scores_gradient_[0], pitch), c, b_gradient,
                 {Onto::kOld});
  multiply_tiles(tokens_, d_state_, tokens_, as_is(scores_gradient_[0], pitch), b, c_gradient,
                 {Onto::kOld});
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
