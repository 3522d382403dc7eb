// A task takes the heads of one key head through a whole sequence, so their states never leave the
// cache and they share each chunk's queries and keys. Short sequences update the pool directly.
#include <cmath>

#include "cpu/scan/delta_core.h"
#include "cpu/scan/ssd_core.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/math.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

class DeltaBlock {
 public:
  DeltaBlock(const GatedDeltaRule& op, const HeadBlock& block)
      : op_(op),
        heads_(block.heads),
        key_column_(block.group * op.key_dim),
        start_(op.sequences.begin(block.sequence)),
        end_(start_ + op.sequences.length(block.sequence)),
        state_size_(op.value_dim * op.key_dim),
        before_(
            advanced(op.state.before(op.sequences, block.sequence), heads_.begin * state_size_)),
        after_(op.state.after(op.sequences, block.sequence) + heads_.begin * state_size_),
        q_(op.type, op.q),
        k_(op.type, op.k),
        v_(op.type, op.v),
        g_(op.type, op.g),
        beta_(op.type, op.beta),
        y_(op.type, op.y, op.heads * op.value_dim) {}

  void scan(int64_t chunk_size) const {
    if (end_ == start_) return carry_over(before_, heads_.size() * state_size_, after_);
    chunk_size == 0 || end_ - start_ <= kMostSteps ? scan_by_steps() : scan_by_chunks(chunk_size);
  }

 private:
  // Reads queries or keys, normalises them if the op does, and multiplies them by `factor`.
  void read_keys(const Input& input, int64_t first, int64_t tokens, float factor, float* to,
                 int64_t pitch) const {
    const int64_t size = op_.key_dim;
    input.read(first, tokens, key_column_, size, to, pitch);
    for (float* row = to; tokens > 0; --tokens, row += pitch) {
      float norm = 1.0f;
      if (op_.normalize) {
        Vec squares = zeros();
        for (int64_t c = 0; c < size; c += kLanes) {
          squares = hn::MulAdd(load(row + c), load(row + c), squares);
        }
        norm = std::sqrt(sum_lanes(squares) + GatedDeltaRule::kNormEps);
      }
      scale(row, size, factor / norm, row);
    }
  }

  // Turns `count` gates of one head into log decays. `bias` is what `dt_bias` adds to them.
  template <class Bias>
  HWY_INLINE void activate_gates(int64_t head, int64_t count, const Bias& bias, float* g) const {
    if (!op_.A) return;
    for (int64_t i = 0; i < count; i += kLanes) {
      store(hn::Mul(softplus(hn::Add(load(g + i), bias(i))), splat(op_.A[head])), g + i);
    }
  }

  // One number for each token, of one head.
  void read_column(const Input& input, int64_t first, int64_t tokens, int64_t head,
                   float* to) const {
    fill(to, tokens, 0.0f);
    float token[kLanes];
    for (int64_t t = 0; t < tokens; ++t) to[t] = *input.view(first + t, head, 1, token);
  }

  void read_log_decays(int64_t first, int64_t tokens, int64_t head, float* to) const {
    read_column(g_, first, tokens, head, to);
    const float bias = op_.dt_bias ? op_.dt_bias[head] : 0.0f;
    activate_gates(head, tokens, [&](int64_t) SSMRT_INLINE_LAMBDA { return splat(bias); }, to);
  }

  void read_channel_log_decays(int64_t token, int64_t head, float* to) const {
    const int64_t size = op_.key_dim;
    g_.read(token, head * size, size, to);
    const auto bias = [&](int64_t c) SSMRT_INLINE_LAMBDA {
      return load_or(op_.dt_bias, head * size + c, size - c, 0.0f);
    };
    activate_gates(head, size, bias, to);
  }

  void read_betas(int64_t first, int64_t tokens, int64_t head, float* to) const {
    read_column(beta_, first, tokens, head, to);
    for (int64_t t = 0; t < tokens; t += kLanes) {
      const Vec beta = op_.beta_sigmoid ? sigmoid(load(to + t)) : load(to + t);
      store(hn::Mul(beta, splat(op_.beta_scale)), to + t);
    }
  }

  void scan_by_steps() const {
    const int64_t size = op_.value_dim;
    const DeltaStep step(op_.key_dim, size);
    const Tile scratch(3, size);
    float *const decay = step.decay(), *const beta = scratch[2];
    for (int64_t t = start_; t < end_; ++t) {
      read_keys(q_, t, 1, op_.scale, step.query(), 0);
      read_keys(k_, t, 1, 1.0f, step.key(), 0);
      for (int64_t h = 0; h < heads_.size(); ++h) {
        const int64_t head = heads_.begin + h, column = head * size;
        if (op_.g_per_channel) {
          read_channel_log_decays(t, head, decay);
          for (int64_t c = 0; c < op_.key_dim; c += kLanes) store(exp(load(decay + c)), decay + c);
        } else {
          read_log_decays(t, 1, head, decay);
          fill(decay, op_.key_dim, std::exp(decay[0]));
        }
        read_betas(t, 1, head, beta);
        float* y = y_.place(t, column, scratch[1]);
        step(v_.view(t, column, size, scratch[0]), beta[0],
             advanced(t == start_ ? before_ : after_, h * state_size_), after_ + h * state_size_,
             y);
        y_.commit(t, column, size, y);
      }
    }
  }

  // A head's rows lie too far apart for the hardware to prefetch them.
  void prefetch(int64_t first, int64_t tokens) const {
    const int64_t column = heads_.begin * op_.value_dim, width = heads_.size() * op_.value_dim;
    for (int64_t t = first; t < std::min(first + tokens, end_); ++t) {
      q_.prefetch(t, key_column_, op_.key_dim);
      k_.prefetch(t, key_column_, op_.key_dim);
      v_.prefetch(t, column, width);
      y_.prefetch(t, column, width);
    }
  }

  void scan_by_chunks(int64_t capacity) const {
    const int64_t size = op_.value_dim;
    SsdStates states(heads_.size(), size, op_.key_dim);
    DeltaChunk chunk(capacity, op_.key_dim, size);
    const Tile g(op_.g_per_channel ? capacity : 1, op_.g_per_channel ? op_.key_dim : capacity);
    const Buffer betas(capacity);

    states.read(before_);
    for (int64_t first = start_; first < end_; first += capacity) {
      const int64_t tokens = std::min(capacity, end_ - first);
      chunk.start(tokens);
      read_keys(q_, first, tokens, op_.scale, chunk.query(0), chunk.key_pitch());
      read_keys(k_, first, tokens, 1.0f, chunk.key(0), chunk.key_pitch());
      prefetch(first + capacity, capacity);
      for (int64_t h = 0; h < heads_.size(); ++h) {
        const int64_t head = heads_.begin + h;
        v_.read(first, tokens, head * size, size, chunk.v);
        read_betas(first, tokens, head, betas.data());
        if (op_.g_per_channel) {
          for (int64_t t = 0; t < tokens; ++t) read_channel_log_decays(first + t, head, g[t]);
          chunk.advance_by_channel(states[h], g, betas.data());
        } else {
          read_log_decays(first, tokens, head, g[0]);
          chunk.advance(states[h], g[0], betas.data());
        }
        y_.write(first, tokens, head * size, size, chunk.y(0), chunk.v.pitch());
      }
    }
    states.write(after_);
  }

  const GatedDeltaRule& op_;
  const Range heads_;
  const int64_t key_column_, start_, end_, state_size_;
  const float* const before_;
  float* const after_;
  const Input q_, k_, v_, g_, beta_;
  const Output y_;
};

// Scans in chunks of kTokens, or token by token if that is 0.
template <int kTokens>
void run_delta_rule(const GatedDeltaRule& op, const Context& context) {
  const struct {
    const Sequences& sequences;
    int64_t heads, groups, head_dim, d_state;
  } sizes{op.sequences, op.heads, op.key_heads, op.value_dim, op.key_dim};
  for_each_head_block(sizes, context,
                      [&](const HeadBlock& block) { DeltaBlock(op, block).scan(kTokens); });
}

}  // namespace

void gated_delta_rule(const GatedDeltaRule& op, const Context& context) {
  // Longer chunks spend more on mixing tokens, and shorter ones on rewriting the state.
  static constexpr Candidate<GatedDeltaRule, Context> kCandidates[] = {
      {"chunks_of_16", run_delta_rule<16>, declines_chunks},
      {"chunks_of_32", run_delta_rule<32>, declines_chunks},
      {"steps", run_delta_rule<0>},
  };
  run_best(kCandidates, op, context);
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
