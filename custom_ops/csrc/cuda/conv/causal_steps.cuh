// A causal convolution of a short sequence, token by token, with or without a ring. An entry of the
// ring has a token's input as its value.
#pragma once

#include "core/ring.h"
#include "cuda/arch/math.cuh"
#include "ops/causal_conv1d.h"

namespace ssmrt::cuda {

// The row of inputs `back` tokens before a cursor's new ones, up to width - 1. Null means zeros.
__device__ __forceinline__ const float* earlier_inputs(const CausalConv1d& op, const Ring& ring,
                                                       const RingCursor& cursor, int back) {
  if (back <= cursor.held) return ring.entry(cursor, ring.values, 0, cursor.held - back);
  if (cursor.is_fresh) return nullptr;
  return cursor.before(op.state) + (op.width - 1 + cursor.held - back) * op.channels;
}

inline constexpr int kMostStepTaps = 4;

// kCount adjacent channels. Taps are padded with zeros in front.
template <class T, int kCount>
class CausalSteps {
 public:
  __device__ __forceinline__ CausalSteps(const CausalConv1d& op, const Ring& ring)
      : op_(op), ring_(ring) {}

  // Loads the weights and the window before new token t, as far as that is older than the new ones.
  __device__ __forceinline__ void load(const RingCursor& own, int channel, int t = 0) {
    cursor = own;
    channel_ = channel;
    const int absent = kTaps - op_.width;
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
      const float* taps = op_.weight + (channel + c) * op_.width - absent;
      bias_[c] = op_.bias ? op_.bias[channel + c] : 0;
      if (kCount > 1 && absent == 0) {
        load_floats(taps, weights_[c]);
        continue;
      }
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) weights_[c][tap] = tap >= absent ? taps[tap] : 0;
    }
#pragma unroll
    for (int i = 0; i < kKept; ++i) {
      const int back = kKept - i - t;
      const float* row =
          i >= absent && back > 0 ? earlier_inputs(op_, ring_, cursor, back) : nullptr;
#pragma unroll
      for (float& seen : seen_[i]) seen = 0;
      if (row) load_floats(row + channel, seen_[i]);
    }
  }

  // Fills the rest of that window, given the input of each new token before t.
  template <class Input>
  __device__ __forceinline__ void fill_window(int t, Input input) {
#pragma unroll
    for (int i = 0; i < kKept; ++i) {
      if (t + i >= kKept) seen_[i][0] = input(t + i - kKept);
    }
  }

  // Takes new token t.
  __device__ __forceinline__ void step(int t, const float (&x)[kCount]) {
    float y[kCount];
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
      y[c] = bias_[c];
#pragma unroll
      for (int i = 0; i < kKept; ++i) {
        y[c] = fmaf(weights_[c][i], seen_[i][c], y[c]);
        seen_[i][c] = i + 1 < kKept ? seen_[(i + 1) % kKept][c] : x[c];
      }
      y[c] = fmaf(weights_[c][kKept], x[c], y[c]);
      if (op_.silu) y[c] = silu(y[c]);
    }
    store_floats(static_cast<T*>(op_.y) + (cursor.token + t) * op_.channels + channel_, y);
    if (cursor.keeps(t))
      store_floats(ring_.entry(cursor, ring_.values, 0, cursor.held + t) + channel_, x);
    if (cursor.writes_after(t)) store_state();
  }

  __device__ __forceinline__ void store_state() const {
#pragma unroll
    for (int i = 0; i < kKept; ++i) {
      const int row = i - (kTaps - static_cast<int>(op_.width));
      if (row >= 0) store_floats(cursor.after(op_.state) + row * op_.channels + channel_, seen_[i]);
    }
  }

  RingCursor cursor;  // idle until `load`

 private:
  static constexpr int kTaps = kMostStepTaps, kKept = kTaps - 1;

  const CausalConv1d& op_;
  const Ring& ring_;
  int channel_;
  float weights_[kCount][kTaps], bias_[kCount], seen_[kKept][kCount];  // oldest first
};

}  // namespace ssmrt::cuda
