// One head's state as its checkpoint and the tokens since, for the replay kernels:
//
//     S = checkpoint diag(decay) + sum_i weight_i value_i key_i^T
//
// Decaying it and adding to it touch only the terms. Reading it is one pass over the checkpoint,
// with one multiply-add for each element and no store.
#pragma once

#include "core/ring.h"
#include "cpu/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

class DeferredState {
 public:
  DeferredState(int64_t terms, int64_t value_dim, int64_t key_dim);

  // `checkpoint` is (value_dim, key_dim), or null for zeros.
  void start(const float* checkpoint);
  void decay(float factor);
  // With a factor for each key channel. It scales the keys of the terms in place.
  void decay(const float* factors);
  // Adds to the weight of a term, whose rows of `keys` and `values` the caller has filled.
  void add(int64_t term, float weight);
  // results[i] = S queries[i], for i < count.
  void read(Matrix queries, int64_t count, const Tile& results) const;
  // Writes S, which becomes the checkpoint. `to` may be the old checkpoint.
  void write(float* to);

  const Tile keys, values;  // each row has zeros up to whole vectors

 private:
  template <int kCount>
  void read_checkpoint(Matrix queries, float* results, int64_t pitch) const;

  const int64_t value_dim_, key_dim_;
  const Buffer weights_, scores_;
  const Tile channels_;  // the checkpoint's decay by channel, and two queries times that
  const float* checkpoint_ = nullptr;
  float decay_ = 1;
  int64_t first_ = 0, end_ = 0;  // the terms in use
};

// A cursor's sequence as a batch of one, so that code written for `Sequences` can take it.
template <class Op>
class OneSequence {
 public:
  OneSequence(const Op& whole, const RingCursor& cursor)
      : op(whole),
        indices_{cursor.token, cursor.token + cursor.length, cursor.slot, !cursor.is_fresh} {
    op.sequences = {1, cursor.length, cursor.length, &indices_[0], &indices_[2], &indices_[3]};
  }
  OneSequence(const OneSequence&) = delete;

  Op op;

 private:
  const int32_t indices_[4];
};

// Copies `count` floats into a row of a Tile, with zeros up to whole vectors.
HWY_INLINE void copy_padded(const float* from, int64_t count, float* to) {
  for (int64_t i = 0; i < count; i += kLanes) store(load(from + i, count - i), to + i);
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
