// The checkpoint comes from memory, which a core reads faster as four streams than as one. So both
// passes over it take a row from each of its quarters at a time.
#include "cpu/scan/deferred_state.h"

#include "cpu/gemm/matmul.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

DeferredState::DeferredState(int64_t terms, int64_t value_dim, int64_t key_dim)
    : keys(terms, key_dim),
      values(terms, value_dim),
      value_dim_(value_dim),
      key_dim_(key_dim),
      weights_(terms),
      scores_(terms),
      channels_(3, key_dim) {}

void DeferredState::start(const float* checkpoint) {
  checkpoint_ = checkpoint;
  decay_ = 1;
  first_ = end_ = 0;
  fill(channels_[0], key_dim_, 1.0f);
}

void DeferredState::decay(float factor) {
  decay_ *= factor;
  for (int64_t i = first_; i < end_; ++i) weights_[i] *= factor;
}

void DeferredState::decay(const float* factors) {
  for (int64_t c = 0; c < key_dim_; c += kLanes) {
    const Vec factor = load(factors + c, key_dim_ - c);
    store(hn::Mul(load(channels_[0] + c), factor), channels_[0] + c);
    for (int64_t i = first_; i < end_; ++i) store(hn::Mul(load(keys[i] + c), factor), keys[i] + c);
  }
}

void DeferredState::add(int64_t term, float weight) {
  if (first_ == end_) first_ = end_ = term;
  for (; end_ <= term; ++end_) weights_[end_] = 0;
  weights_[term] += weight;
}

template <int kCount>
void DeferredState::read_checkpoint(Matrix queries, float* results, int64_t pitch) const {
  const int64_t size = key_dim_, quarter = ceil_div(value_dim_, 4), apart = channels_.pitch();
  float* const decayed = channels_[1];
  for (int64_t c = 0; c < size; c += kLanes) {
    const Vec factor = hn::Mul(load(channels_[0] + c), splat(decay_));
    for (int q = 0; q < kCount; ++q) {
      store(hn::Mul(load(queries.data + q * queries.pitch + c), factor), decayed + q * apart + c);
    }
  }
  for (int64_t first = 0; first < quarter; ++first) {
    int64_t rows[4];  // past the end, the last one again
    for (int r = 0; r < 4; ++r) rows[r] = std::min(first + r * quarter, value_dim_ - 1);
    Vec sums[kCount][4];
    SSMRT_UNROLL
    for (int i = 0; i < 4 * kCount; ++i) sums[i / 4][i % 4] = zeros();
    for_each_vector(size, [&](int64_t c, int64_t lanes) SSMRT_INLINE_LAMBDA {
      SSMRT_UNROLL
      for (int r = 0; r < 4; ++r) {
        const float* at = checkpoint_ + rows[r] * size + c;
        prefetch_stream(at);
        const Vec row = load(at, lanes);
        SSMRT_UNROLL
        for (int q = 0; q < kCount; ++q) {
          sums[q][r] = hn::MulAdd(row, load(decayed + q * apart + c), sums[q][r]);
        }
      }
    });
    SSMRT_UNROLL
    for (int q = 0; q < kCount; ++q) {
      float totals[4];
      store_lane_sums(sums[q], totals, 4);
      for (int r = 0; r < 4; ++r) results[q * pitch + rows[r]] = totals[r];
    }
  }
}

void DeferredState::read(Matrix queries, int64_t count, const Tile& results) const {
  for (int64_t q = 0; q < count; ++q) fill(results[q], value_dim_, 0.0f);
  for (int64_t q = 0; checkpoint_ && q < count; q += 2) {
    const Matrix pair{queries.data + q * queries.pitch, queries.pitch};
    q + 1 < count ? read_checkpoint<2>(pair, results[q], results.pitch())
                  : read_checkpoint<1>(pair, results[q], results.pitch());
  }
  const int64_t terms = end_ - first_;
  for (int64_t q = 0; terms > 0 && q < count; ++q) {
    dot_rows(1, terms, key_dim_, queries.data + q * queries.pitch, 0, keys[first_], keys.pitch(),
             scores_.data(), 0);
    for (int64_t i = 0; i < terms; ++i) scores_[i] *= weights_[first_ + i];
    multiply(1, value_dim_, terms, as_is(scores_.data(), 0), values[first_], values.pitch(),
             results[q], 0, {Onto::kOld});
  }
}

void DeferredState::write(float* to) {
  const int64_t size = key_dim_, quarter = ceil_div(value_dim_, 4), terms = end_ - first_;
  if (!checkpoint_) std::fill_n(to, value_dim_ * size, 0.0f);
  const float* const from = checkpoint_ ? checkpoint_ : to;
  const Tile weighted(terms, value_dim_);
  for (int64_t i = 0; i < terms; ++i) {
    scale(values[first_ + i], value_dim_, weights_[first_ + i], weighted[i]);
  }
  scale(channels_[0], size, decay_, channels_[0]);
  const float *const decays = channels_[0], *const key = keys[first_], *const value = weighted[0];
  const int64_t key_pitch = keys.pitch(), value_pitch = weighted.pitch();

  const auto update = [&](auto constant, int64_t first) HWY_ATTR {
    constexpr int kCount = constant;
    for_each_vector(size, [&](int64_t c, int64_t lanes) SSMRT_INLINE_LAMBDA {
      const int64_t at = first * size + c, apart = quarter * size;
      auto sums = SSMRT_EACH(zeros());
      for (int64_t term = 0; term < terms; ++term) {
        const Vec across = load(key + term * key_pitch + c);
        const float* down = value + term * value_pitch + first;
        sums = SSMRT_EACH(hn::MulAdd(splat(down[i * quarter]), across, sums[i]));
      }
      SSMRT_UNROLL
      for (int r = 0; r < kCount; ++r) {
        prefetch_stream(from + at + r * apart);
        const Vec old = load(from + at + r * apart, lanes);
        store(hn::MulAdd(old, load(decays + c), sums[r]), to + at + r * apart, lanes);
      }
    });
  };
  for (int64_t first = 0; first < quarter; ++first) {
    if (first + 3 * quarter < value_dim_) {
      update(std::integral_constant<int, 4>(), first);
      continue;
    }
    for (int64_t row = first; row < value_dim_; row += quarter) {
      update(std::integral_constant<int, 1>(), row);
    }
  }
  start(to);
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
