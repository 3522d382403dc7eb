// The backward pass of SelectiveScan, by checkpointing. A block of channels goes through a sequence
// twice, with SIMD lanes along the channels. The first pass saves the state that enters each
// segment. The second takes the segments from last to first: it recomputes one, keeping each state
// and decay in the L2 cache, and then backpropagates through it. The two exponentials for each
// element of the state bound the kernel.
#include "cpu/scan/scan_backward.h"
#include "cpu/simd/transpose.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

class SelectiveBackward {
 public:
  // The backward loop keeps five vectors in registers for each of these.
  static constexpr int kVectors = kRegisters == 32 ? 4 : 2;
  static constexpr int64_t kWidth = kVectors * kLanes, kSegment = 32;

  SelectiveBackward(const Backward<SelectiveScan>& op, const BackwardTask& task)
      : op_(op.scan),
        gradients_(op.gradients),
        task_(task),
        start_(op_.sequences.begin(task.sequence)),
        length_(op_.sequences.length(task.sequence)),
        segments_(ceil_div(length_, kSegment)),
        size_(op_.d_state * kWidth) {}

  // At most kWidth channels. The lanes beyond them hold zeros throughout.
  void differentiate(Range channels) {
    first_ = channels.begin;
    count_ = channels.size();
    const int64_t d_state = op_.d_state, at = first_ * d_state;
    const int64_t row = op_.sequences.slot(task_.sequence) * op_.state.row_size + at;
    const float* before = op_.state.before(op_.sequences, task_.sequence);
    read_transposed(op_.A + at, A_.data());
    read_transposed(advanced(before, at), entering_.data());
    read_transposed(gradients_.new_state + row, state_gradient_.data());
    read_parameter(op_.D, D_.data());
    read_parameter(op_.dt_bias, bias_.data());
    fill(A_gradient_.data(), size_, 0.0f);
    fill(D_gradient_.data(), kWidth, 0.0f);
    fill(bias_gradient_.data(), kWidth, 0.0f);

    for (int64_t s = 0; s + 1 < segments_; ++s) {
      read_segment(s);
      float* state = &entering_[(s + 1) * size_];
      for (int64_t i = 0; i < tokens_; ++i) advance<false>(i, i ? state : state - size_, state);
    }
    for (int64_t s = segments_ - 1; s >= 0; --s) differentiate_segment(s);

    if (!before) fill(state_gradient_.data(), size_, 0.0f);
    transpose(state_gradient_.data(), kWidth, d_state, count_, gradients_.state + row, d_state);
    transpose(A_gradient_.data(), kWidth, d_state, count_, task_.A + at, d_state);
    if (task_.D) add_onto(D_gradient_.data(), count_, task_.D + first_);
    if (task_.dt_bias) add_onto(bias_gradient_.data(), count_, task_.dt_bias + first_);
  }

 private:
  // From (channels, d_state), or from zeros if `from` is null.
  void read_transposed(const float* from, float* to) const {
    fill(to, size_, 0.0f);
    if (from) transpose(from, op_.d_state, count_, op_.d_state, to, kWidth);
  }

  void read_parameter(const float* from, float* to) const {
    fill(to, kWidth, 0.0f);
    if (from) std::copy_n(from + first_, count_, to);
  }

  void read_channels(Rows from, const Tile& to) const {
    if (count_ < kWidth) fill(to[0], tokens_ * to.pitch(), 0.0f);
    Input(op_.type, from).read(token_, tokens_, first_, count_, to);
  }

  void write_channels(const Tile& from, void* to) const {
    const Output output(op_.type, to, op_.channels);
    output.write(token_, tokens_, first_, count_, from[0], from.pitch());
  }

  // Where the segment's i-th step lies in its tiles.
  int64_t row_of(int64_t i) const { return op_.reverse ? tokens_ - 1 - i : i; }

  void read_segment(int64_t segment) {
    const int64_t done = segment * kSegment;
    tokens_ = std::min(kSegment, length_ - done);
    token_ = start_ + (op_.reverse ? length_ - done - tokens_ : done);
    read_channels(op_.x, x_);
    read_channels(op_.dt, dt_);
    Input(op_.type, op_.B).read(token_, tokens_, task_.group * op_.d_state, op_.d_state, B_);
    for (int64_t t = 0; t < tokens_; ++t) {
      for (int64_t c = 0; c < kWidth; c += kLanes) {
        const Vec raw = hn::Add(load(dt_[t] + c), load(&bias_[c]));
        store(raw, dt_[t] + c);
        store(op_.dt_softplus ? softplus(raw) : raw, steps_[t] + c);
      }
    }
  }

  // One step. With kRecord it also keeps the decays, and takes y's gradient back through the gate.
  template <bool kRecord>
  void advance(int64_t i, const float* from, float* to) const {
    const int64_t t = row_of(i), d_state = op_.d_state;
    const float *A = A_.data(), *B = B_[t], *C = C_[t];
    float* decays = &decays_[i * size_];
    Vec step[kVectors], weighted[kVectors], y[kVectors];
    SSMRT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Vec delta = load(steps_[t] + v * kLanes), x = load(x_[t] + v * kLanes);
      step[v] = hn::Mul(delta, splat(kLog2E));
      weighted[v] = hn::Mul(delta, x);
      y[v] = hn::Mul(load(&D_[v * kLanes]), x);
    }
    for (int64_t n = 0; n < d_state; ++n) {
      const Vec b = splat(B[n]), c = kRecord ? splat(C[n]) : zeros();
      SSMRT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const int64_t at = n * kWidth + v * kLanes;
        const Vec decay = exp2(hn::Mul(step[v], load(A + at)));
        const Vec state = hn::MulAdd(decay, load(from + at), hn::Mul(weighted[v], b));
        store(state, to + at);
        if constexpr (kRecord) {
          store(decay, decays + at);
          y[v] = hn::MulAdd(state, c, y[v]);
        }
      }
    }
    if (!kRecord || !op_.z.data) return;
    SSMRT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      ungate(y[v], y_gradient_[t] + v * kLanes, z_[t] + v * kLanes);
    }
  }

  // Backpropagates the state's gradient through one token. x and dt are overwritten by their
  // gradients. The terms of the gradients of B and C are left as one vector for each state element.
  void backward(int64_t i) const {
    const int64_t t = row_of(i), d_state = op_.d_state, size = size_;
    const float *A = A_.data(), *B = B_[t], *C = C_[t];
    const float *before = &states_[i * size], *decays = &decays_[i * size];
    float *state_gradient = state_gradient_.data(), *A_gradient = A_gradient_.data();
    float *B_terms = B_terms_.data(), *C_terms = C_terms_.data();
    Vec step[kVectors], weighted[kVectors], y_gradient[kVectors];
    Vec step_gradient[kVectors], weighted_gradient[kVectors];
    SSMRT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      step[v] = load(steps_[t] + v * kLanes);
      weighted[v] = hn::Mul(step[v], load(x_[t] + v * kLanes));
      y_gradient[v] = load(y_gradient_[t] + v * kLanes);
      step_gradient[v] = weighted_gradient[v] = zeros();
    }
    for (int64_t n = 0; n < d_state; ++n) {
      const Vec b = splat(B[n]), c = splat(C[n]);
      Vec b_gradient = zeros(), c_gradient = zeros();
      SSMRT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const int64_t at = n * kWidth + v * kLanes;
        const Vec leaving = hn::MulAdd(y_gradient[v], c, load(state_gradient + at));
        const Vec entering = hn::Mul(leaving, load(decays + at));
        const Vec exponent = hn::Mul(entering, load(before + at));
        store(entering, state_gradient + at);
        store(hn::MulAdd(exponent, step[v], load(A_gradient + at)), A_gradient + at);
        step_gradient[v] = hn::MulAdd(exponent, load(A + at), step_gradient[v]);
        weighted_gradient[v] = hn::MulAdd(leaving, b, weighted_gradient[v]);
        b_gradient = hn::MulAdd(leaving, weighted[v], b_gradient);
        c_gradient = hn::MulAdd(y_gradient[v], load(before + size + at), c_gradient);
      }
      store(b_gradient, B_terms + n * kLanes);
      store(c_gradient, C_terms + n * kLanes);
    }
    SSMRT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int64_t c = v * kLanes;
      const Vec x = load(x_[t] + c), skipped = hn::Mul(load(&D_[c]), y_gradient[v]);
      Vec dt = hn::MulAdd(weighted_gradient[v], x, step_gradient[v]);
      if (op_.dt_softplus) dt = hn::Mul(dt, sigmoid(load(dt_[t] + c)));
      store(hn::MulAdd(weighted_gradient[v], step[v], skipped), x_[t] + c);
      store(dt, dt_[t] + c);
      store(hn::MulAdd(y_gradient[v], x, load(&D_gradient_[c])), &D_gradient_[c]);
      store(hn::Add(dt, load(&bias_gradient_[c])), &bias_gradient_[c]);
    }
  }

  // Adds the lanes of each vector of `terms` to a token's row of the gradient of B or C.
  void add_terms(const Buffer& terms, int64_t token, float* gradient) const {
    const int64_t d_state = op_.d_state;
    for (int64_t n = 0; n < d_state; n += 4) {
      Vec four[4];
      SSMRT_UNROLL
      for (int k = 0; k < 4; ++k) four[k] = load(&terms[std::min(n + k, d_state - 1) * kLanes]);
      store_lane_sums(four, &sums_[n], 4);
    }
    add_onto(sums_.data(), d_state, gradient + (token * op_.groups + task_.group) * d_state);
  }

  void differentiate_segment(int64_t segment) {
    read_segment(segment);
    read_channels(gradients_.y, y_gradient_);
    if (op_.z.data) read_channels(op_.z, z_);
    Input(op_.type, op_.C).read(token_, tokens_, task_.group * op_.d_state, op_.d_state, C_);

    std::copy_n(&entering_[segment * size_], size_, states_.data());
    for (int64_t i = 0; i < tokens_; ++i) {
      advance<true>(i, &states_[i * size_], &states_[(i + 1) * size_]);
    }
    for (int64_t i = tokens_ - 1; i >= 0; --i) {
      backward(i);
      add_terms(B_terms_, token_ + row_of(i), task_.B);
      add_terms(C_terms_, token_ + row_of(i), task_.C);
    }

    write_channels(x_, gradients_.x);
    write_channels(dt_, gradients_.dt);
    if (op_.z.data) write_channels(z_, gradients_.z);
  }

  const SelectiveScan& op_;
  const ScanGradients& gradients_;
  const BackwardTask task_;
  const int64_t start_, length_, segments_, size_;
  int64_t first_ = 0, count_ = 0;   // the block's channels
  int64_t token_ = 0, tokens_ = 0;  // the segment's tokens

  // Matrices of (d_state, kWidth).
  const Buffer A_{size_}, A_gradient_{size_}, state_gradient_{size_};
  const Buffer entering_{std::max<int64_t>(segments_, 1) * size_};
  const Buffer states_{(kSegment + 1) * size_}, decays_{kSegment * size_};

  const Buffer D_{kWidth}, D_gradient_{kWidth}, bias_{kWidth}, bias_gradient_{kWidth};
  const Buffer B_terms_{op_.d_state * kLanes}, C_terms_{op_.d_state * kLanes}, sums_{op_.d_state};
  const Tile x_{kSegment, kWidth}, dt_{kSegment, kWidth}, steps_{kSegment, kWidth};
  const Tile z_{kSegment, kWidth}, y_gradient_{kSegment, kWidth};
  const Tile B_{kSegment, op_.d_state}, C_{kSegment, op_.d_state};
};

}  // namespace

void selective_scan_backward(const Backward<SelectiveScan>& op, const Context& context) {
  constexpr int64_t kWidth = SelectiveBackward::kWidth;
  const int64_t channels = op.scan.channels, per_group = channels / op.scan.groups;
  const auto differentiate = [&](const BackwardTask& task) {
    SelectiveBackward backward(op, task);
    const int64_t first = task.group * per_group;
    for (int64_t unit = task.units.begin; unit < task.units.end; ++unit) {
      const Range block = Range{unit, unit + 1}.scaled(kWidth, per_group);
      backward.differentiate({first + block.begin, first + block.end});
    }
  };
  for_each_backward_task(op, context, ceil_div(per_group, kWidth),
                         {channels * op.scan.d_state, channels, channels}, differentiate);
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
