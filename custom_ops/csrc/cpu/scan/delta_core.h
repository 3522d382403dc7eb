// The recurrence of the gated delta rule. For one head, with a decay d_t for each key channel:
//
//     S'  = S_{t-1} diag(d_t)        u_t = beta_t (v_t - S' k_t)
//     S_t = S' + u_t k_t^T           y_t = S_t q_t
#pragma once

#include "cpu/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

// Advances a state by a chunk of tokens with GEMMs. Call `start` and fill each `query` and `key`.
// Then, for each head that shares them, fill `v`, call one `advance` and read `y`. The state is
// transposed to (key_dim, value_dim), as in `SsdStates`.
class DeltaChunk {
 public:
  DeltaChunk(int64_t capacity, int64_t key_dim, int64_t value_dim);

  void start(int64_t tokens) { tokens_ = tokens, is_correlated_ = false; }
  float* query(int64_t token) const { return operands_[token]; }
  float* key(int64_t token) const { return operands_[tokens_ + token]; }
  int64_t key_pitch() const { return operands_.pitch(); }
  const float* y(int64_t token) const { return results_[token]; }

  // One log decay and one beta for each token. `g` is read as whole vectors.
  void advance(float* state, const float* g, const float* beta);
  // The same with a row of log decays for each token.
  void advance_by_channel(float* state, const Tile& g, const float* beta);

  const Tile v;  // (tokens, value_dim)

 private:
  void correlate();
  void weigh_scores(const float* g);
  void score_by_channel(const Tile& g);
  void solve_and_read(const float* beta);

  int64_t key_dim_, value_dim_, tokens_ = 0;
  bool is_correlated_ = false;
  // Each of these has a row for every query, and then one for every key.
  Tile operands_;  // (2 tokens, key_dim)
  Tile decayed_;   // the same, times the decay of each channel since the chunk's start
  Tile scores_;    // (2 tokens, tokens): the products with each key
  Tile mixing_;    // the same, with the decay between the two tokens
  Tile results_;   // (2 tokens, value_dim): what each reads in the old state, and then y and u
  Tile keys_transposed_, keys_at_end_;
  Buffer decay_, since_start_, until_end_, channel_decay_, channel_total_;
};

// One token's update of one head, in one pass over a (value_dim, key_dim) state.
class DeltaStep {
 public:
  DeltaStep(int64_t key_dim, int64_t value_dim);

  // Fill these first, with zeros up to whole vectors in `query` and `key`.
  float* query() const { return rows_[0]; }
  float* key() const { return rows_[1]; }
  float* decay() const { return rows_[2]; }

  // `from` is null for zeros, and may be `to`.
  void operator()(const float* v, float beta, const float* from, float* to, float* y) const;

 private:
  template <int kRows>
  void update_rows(int64_t first, int64_t apart, const float* v, float beta, float overlap,
                   const float* from, float* to, float* y) const;

  int64_t key_dim_, value_dim_;
  Tile rows_;  // the three above, and then the query and the key times the decay
};

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
