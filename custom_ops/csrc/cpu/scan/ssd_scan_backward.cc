// The backward pass of SSDScan, by checkpointing. A few heads of one group go through a sequence
// twice. The first pass saves the states that enter each segment. The second takes the segments
// from last to first: it recomputes the states that enter a segment's chunks, and then
// backpropagates through the chunks. FMA throughput bounds the kernel.
#include "cpu/scan/scan_backward.h"
#include "cpu/scan/ssd_chunk_backward.h"
#include "cpu/simd/transpose.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

class SsdBackward {
 public:
  // A guess: a segment's states for this many heads of (64, 128) about fill an L2 cache.
  static constexpr int64_t kMostHeads = 3, kSegmentChunks = 8;
  static constexpr int64_t kTokens = SsdChunkBackward::kTokens;

  SsdBackward(const Backward<SsdScan>& op, const BackwardTask& task)
      : op_(op.scan),
        gradients_(op.gradients),
        task_(task),
        start_(op_.sequences.begin(task.sequence)),
        length_(op_.sequences.length(task.sequence)),
        chunks_(ceil_div(length_, kTokens)),
        segments_(ceil_div(chunks_, kSegmentChunks)),
        chunk_(op_.head_dim, op_.d_state),
        head_size_(op_.d_state * chunk_.x.pitch()),
        size_(std::min(kMostHeads, task.units.size()) * head_size_) {}

  void differentiate(Range heads) {
    heads_ = heads;
    const int64_t stored = op_.head_dim * op_.d_state, at = heads.begin * stored;
    const int64_t row = op_.sequences.slot(task_.sequence) * op_.state.row_size + at;
    const float* before = op_.state.before(op_.sequences, task_.sequence);
    read_states(advanced(before, at), entering_.data());
    read_states(gradients_.new_state + row, state_gradients_.data());

    for (int64_t s = 0; s + 1 < segments_; ++s) {
      float* states = &entering_[(s + 1) * size_];
      copy_states(states - size_, states);
      for (int64_t k = 0; k < kSegmentChunks; ++k) advance(s * kSegmentChunks + k, states);
    }
    for (int64_t s = segments_ - 1; s >= 0; --s) {
      const int64_t first = s * kSegmentChunks, count = std::min(kSegmentChunks, chunks_ - first);
      copy_states(&entering_[s * size_], states_.data());
      for (int64_t k = 0; k + 1 < count; ++k) {
        copy_states(&states_[k * size_], &states_[(k + 1) * size_]);
        advance(first + k, &states_[(k + 1) * size_]);
      }
      for (int64_t k = count - 1; k >= 0; --k) backward(first + k, &states_[k * size_]);
    }

    if (!before) fill(state_gradients_.data(), size_, 0.0f);
    for (int64_t h = 0; h < heads.size(); ++h) {
      transpose(&state_gradients_[h * head_size_], chunk_.x.pitch(), op_.d_state, op_.head_dim,
                gradients_.state + row + h * stored, op_.d_state);
    }
  }

 private:
  // From (heads, head_dim, d_state), or from zeros if `from` is null.
  void read_states(const float* from, float* to) const {
    fill(to, size_, 0.0f);
    for (int64_t h = 0; from && h < heads_.size(); ++h) {
      transpose(from + h * op_.head_dim * op_.d_state, op_.d_state, op_.head_dim, op_.d_state,
                to + h * head_size_, chunk_.x.pitch());
    }
  }

  void copy_states(const float* from, float* to) const {
    std::copy_n(from, heads_.size() * head_size_, to);
  }

  void read_head(Rows from, int64_t head, const Tile& to) const {
    Input(op_.type, from).read(token_, tokens_, head * op_.head_dim, op_.head_dim, to);
  }

  void write_head(const Tile& from, int64_t head, void* to) const {
    const Output output(op_.type, to, op_.heads * op_.head_dim);
    output.write(token_, tokens_, head * op_.head_dim, op_.head_dim, from[0], from.pitch());
  }

  // Reads B, and computes each head's time steps and their derivatives with respect to dt.
  void read_chunk(int64_t chunk) {
    token_ = start_ + chunk * kTokens;
    tokens_ = std::min(kTokens, length_ - chunk * kTokens);
    Input(op_.type, op_.B).read(token_, tokens_, task_.group * op_.d_state, op_.d_state, chunk_.b);
    Input(op_.type, op_.dt).read(token_, tokens_, heads_.begin, heads_.size(), dt_);
    transpose_padded(dt_[0], dt_.pitch(), tokens_, heads_.size(), steps_[0], steps_.pitch());
    for (int64_t h = 0; h < heads_.size(); ++h) {
      const Vec bias = splat(op_.dt_bias ? op_.dt_bias[heads_.begin + h] : 0.0f);
      for (int64_t t = 0; t < tokens_; t += kLanes) {
        const Vec raw = hn::Add(load(steps_[h] + t), bias);
        const Vec step = op_.dt_softplus ? softplus(raw) : raw;
        const Vec clamped = at_most(at_least(step, op_.dt_min), op_.dt_max);
        const Vec slope = op_.dt_softplus ? sigmoid(raw) : splat(1.0f);
        store(clamped, steps_[h] + t);
        store(hn::IfThenElseZero(hn::Eq(step, clamped), slope), slopes_[h] + t);
      }
    }
  }

  void advance(int64_t chunk, float* states) {
    read_chunk(chunk);
    for (int64_t h = 0, head = heads_.begin; head < heads_.end; ++h, ++head) {
      read_head(op_.x, head, chunk_.x);
      chunk_.weigh(tokens_, steps_[h], op_.A[head]);
      chunk_.advance(states + h * head_size_);
    }
  }

  Vec skip(int64_t head, int64_t p) const {
    if (op_.D_per_channel) return load(op_.D + head * op_.head_dim + p, op_.head_dim - p);
    return splat(op_.D ? op_.D[head] : 0.0f);
  }

  void differentiate_gate(int64_t head, const float* state) const {
    chunk_.recompute(state);
    read_head(op_.z, head, z_);
    for (int64_t p = 0; p < op_.head_dim; p += kLanes) {
      const Vec D = skip(head, p);
      for (int64_t t = 0; t < tokens_; ++t) {
        const Vec y = hn::MulAdd(D, load(chunk_.x[t] + p), load(chunk_.y[t] + p));
        ungate(y, chunk_.y_gradient[t] + p, z_[t] + p);
      }
    }
    write_head(z_, head, gradients_.z);
  }

  void differentiate_skip(int64_t head) const {
    for (int64_t p = 0; p < op_.head_dim; p += kLanes) {
      const Vec D = skip(head, p);
      Vec sum = zeros();
      for (int64_t t = 0; t < tokens_; ++t) {
        const Vec y_gradient = load(chunk_.y_gradient[t] + p);
        float* x_gradient = chunk_.x_gradient[t] + p;
        store(hn::MulAdd(D, y_gradient, load(x_gradient)), x_gradient);
        sum = hn::MulAdd(y_gradient, load(chunk_.x[t] + p), sum);
      }
      if (op_.D_per_channel) {
        float* total = task_.D + head * op_.head_dim + p;
        store(hn::Add(sum, load(total, op_.head_dim - p)), total, op_.head_dim - p);
      } else {
        task_.D[head] += sum_lanes(sum);
      }
    }
  }

  // dt's gradient takes the place of dt.
  void differentiate_steps(int64_t h, int64_t head) const {
    float A_gradient = 0.0f, bias_gradient = 0.0f;
    for (int64_t t = 0; t < tokens_; ++t) {
      const float exponent = chunk_.exponent_gradient[t];
      dt_[t][h] = slopes_[h][t] * (chunk_.weight_gradient[t] + op_.A[head] * exponent);
      A_gradient += steps_[h][t] * exponent;
      bias_gradient += dt_[t][h];
    }
    task_.A[head] += A_gradient;
    if (task_.dt_bias) task_.dt_bias[head] += bias_gradient;
  }

  void backward(int64_t chunk, const float* states) {
    read_chunk(chunk);
    Input(op_.type, op_.C).read(token_, tokens_, task_.group * op_.d_state, op_.d_state, chunk_.c);
    chunk_.begin(tokens_);
    for (int64_t h = 0, head = heads_.begin; head < heads_.end; ++h, ++head) {
      read_head(op_.x, head, chunk_.x);
      read_head(gradients_.y, head, chunk_.y_gradient);
      chunk_.weigh(tokens_, steps_[h], op_.A[head]);
      chunk_.mix();
      if (op_.z.data) differentiate_gate(head, states + h * head_size_);
      chunk_.backward(states + h * head_size_, &state_gradients_[h * head_size_]);
      if (op_.D) differentiate_skip(head);
      differentiate_steps(h, head);
      write_head(chunk_.x_gradient, head, gradients_.x);
    }
    chunk_.end();

    const Output dt_gradient(op_.type, gradients_.dt, op_.heads);
    dt_gradient.write(token_, tokens_, heads_.begin, heads_.size(), dt_[0], dt_.pitch());
    for (int64_t t = 0; t < tokens_; ++t) {
      const int64_t at = ((token_ + t) * op_.groups + task_.group) * op_.d_state;
      add_onto(chunk_.b_gradient[t], op_.d_state, task_.B + at);
      add_onto(chunk_.c_gradient[t], op_.d_state, task_.C + at);
    }
  }

  const SsdScan& op_;
  const ScanGradients& gradients_;
  const BackwardTask task_;
  const int64_t start_, length_, chunks_, segments_;
  SsdChunkBackward chunk_;
  const int64_t head_size_, size_;  // the floats in one head's state, and in all the heads'
  Range heads_{};
  int64_t token_ = 0, tokens_ = 0;  // the chunk's tokens

  const Buffer entering_{std::max<int64_t>(segments_, 1) * size_};
  const Buffer states_{std::min(kSegmentChunks, chunks_) * size_}, state_gradients_{size_};
  const Tile dt_{kTokens, kMostHeads}, steps_{kMostHeads, kTokens}, slopes_{kMostHeads, kTokens};
  const Tile z_{kTokens, op_.head_dim};
};

}  // namespace

void ssd_scan_backward(const Backward<SsdScan>& op, const Context& context) {
  constexpr int64_t kMostHeads = SsdBackward::kMostHeads;
  const int64_t heads = op.scan.heads, per_group = heads / op.scan.groups;
  const int64_t skips = op.scan.D_per_channel ? heads * op.scan.head_dim : heads;
  const auto differentiate = [&](const BackwardTask& task) {
    SsdBackward backward(op, task);
    const int64_t first = task.group * per_group, end = first + task.units.end;
    for (int64_t head = first + task.units.begin; head < end; head += kMostHeads) {
      backward.differentiate({head, std::min(head + kMostHeads, end)});
    }
  };
  for_each_backward_task(op, context, per_group, {heads, skips, heads}, differentiate);
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
