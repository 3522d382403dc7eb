// A task takes a few heads of one group through a whole sequence, so their states never leave the
// cache and they share each chunk's C B^T. Short sequences update the pool directly instead.
#include <cmath>

#include "core/call.h"
#include "cpu/scan/ssd_core.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/math.h"
#include "cpu/simd/transpose.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

class SsdBlock {
 public:
  SsdBlock(const SsdScan& op, const HeadBlock& block)
      : op_(op),
        heads_(block.heads),
        group_column_(block.group * op.d_state),
        start_(op.sequences.begin(block.sequence)),
        end_(start_ + op.sequences.length(block.sequence)),
        state_size_(op.head_dim * op.d_state),
        before_(
            advanced(op.state.before(op.sequences, block.sequence), heads_.begin * state_size_)),
        after_(op.state.after(op.sequences, block.sequence) + heads_.begin * state_size_),
        x_(op.type, op.x),
        z_(op.type, op.z),
        B_(op.type, op.B),
        C_(op.type, op.C),
        y_(op.type, op.y, op.heads * op.head_dim),
        gate_(op.head_dim) {}

  void scan(int64_t chunk_size) const {
    if (end_ == start_) return carry_over(before_, heads_.size() * state_size_, after_);
    chunk_size == 0 || end_ - start_ <= kMostSteps ? scan_by_steps() : scan_by_chunks(chunk_size);
  }

  // An entry has B as its key, x times the time step as its value, and the decay as its gate.
  void replay(const Ring& ring, const RingCursor& cursor) const {
    const int64_t size = op_.head_dim, d_state = op_.d_state, group = group_column_ / d_state;
    const int held = cursor.held, length = cursor.length;
    DeferredState state(held + length, size, d_state);
    const Tile c(length, d_state), steps(length, heads_.size()), x(1, size), y(1, size);
    B_.read(start_, length, group_column_, d_state, state.keys[held], state.keys.pitch());
    C_.read(start_, length, group_column_, d_state, c);
    for (int t = 0; t < length; ++t) read_steps(start_ + t, steps[t]);
    const bool writes_keys = heads_.begin % (op_.heads / op_.groups) == 0;
    for (int i = 0; i < held + length; ++i) {
      float* key = ring.entry(cursor, ring.keys, group, i);
      if (i < held) copy_padded(key, d_state, state.keys[i]);
      if (i >= held && writes_keys && cursor.keeps(i - held)) std::copy_n(state.keys[i], d_state, key);
    }

    for (int64_t h = 0; h < heads_.size(); ++h) {
      const int64_t head = heads_.begin + h;
      state.start(advanced(before_, h * state_size_));
      for (int i = 0, t = -held; t < length; ++i, ++t) {
        float* const value = ring.entry(cursor, ring.values, head, i);
        float* const gate = ring.entry(cursor, ring.gates, head, i);
        const float decay = t < 0 ? *gate : std::exp(steps[t][h] * op_.A[head]);
        if (t < 0) {
          copy_padded(value, size, state.values[i]);
        } else {
          x_.read(start_ + t, head * size, size, x[0]);
          scale(x[0], size, steps[t][h], state.values[i]);
          if (cursor.keeps(t)) std::copy_n(state.values[i], size, value), *gate = decay;
        }
        state.decay(decay);
        state.add(i, 1.0f);
        if (cursor.writes_after(t)) state.write(after_ + h * state_size_);
        if (t < 0) continue;
        state.read({c[t], 0}, 1, y);
        finish(start_ + t, head, x[0], y[0]);
      }
    }
  }

 private:
  // The time step of each of the block's heads at one token.
  void read_steps(int64_t token, float* steps) const {
    const int64_t count = heads_.size();
    Input(op_.type, op_.dt).read(token, heads_.begin, count, steps);
    for (int64_t h = 0; h < count; h += kLanes) {
      Vec step = hn::Add(load(steps + h), load_or(op_.dt_bias, heads_.begin + h, count - h, 0.0f));
      if (op_.dt_softplus) step = softplus(step);
      store(at_most(at_least(step, op_.dt_min), op_.dt_max), steps + h);
    }
  }

  // Adds the skip connection to the scan's output, gates it and writes it. Overwrites `scanned`.
  HWY_INLINE void finish(int64_t token, int64_t head, const float* x, float* scanned) const {
    const int64_t size = op_.head_dim, column = head * size;
    const float* z = z_ ? z_.view(token, column, size, gate_.data()) : nullptr;
    const float* skips = op_.D_per_channel ? op_.D + column : nullptr;
    const float skip = op_.D && !skips ? op_.D[head] : 0.0f;
    float* out = y_.place(token, column, scanned);
    for_each_vector(size, [&](int64_t p, int64_t lanes) SSMRT_INLINE_LAMBDA {
      Vec value = hn::MulAdd(load_or(skips, p, lanes, skip), load(x + p), load(scanned + p, lanes));
      if (z) value = hn::Mul(value, silu(load(z + p, lanes)));
      store(value, out + p, lanes);
    });
    y_.commit(token, column, size, out);
  }

  void scan_by_steps() const {
    const int64_t size = op_.head_dim;
    const Tile x(2, size), y(1, size), b(1, op_.d_state), c(1, op_.d_state);
    const Buffer steps(heads_.size());
    const SsdStep step{size, op_.d_state, 1, 1, x, b, c, y};
    for (int64_t t = start_; t < end_; ++t) {
      B_.read(t, group_column_, op_.d_state, b[0]);
      C_.read(t, group_column_, op_.d_state, c[0]);
      read_steps(t, steps.data());
      for (int64_t h = 0; h < heads_.size(); ++h) {
        const int64_t head = heads_.begin + h;
        x_.read(t, head * size, size, x[1]);
        scale(x[1], size, steps[h], x[0]);
        step(std::exp(steps[h] * op_.A[head]),
             advanced(t == start_ ? before_ : after_, h * state_size_), after_ + h * state_size_);
        finish(t, head, x[1], y[0]);
      }
    }
  }

  void scan_by_chunks(int64_t capacity) const {
    const int64_t count = heads_.size(), size = op_.head_dim;
    SsdStates states(count, size, op_.d_state);
    SsdChunk chunk(capacity, 1, size, op_.d_state);
    const Tile steps_by_token(capacity, count), steps(count, capacity);
    const Buffer log_decays(capacity);

    states.read(before_);
    for (int64_t first = start_; first < end_; first += capacity) {
      const int64_t tokens = std::min(capacity, end_ - first);
      B_.read(first, tokens, group_column_, op_.d_state, chunk.b);
      C_.read(first, tokens, group_column_, op_.d_state, chunk.c);
      chunk.correlate(tokens);
      for (int64_t t = 0; t < tokens; ++t) read_steps(first + t, steps_by_token[t]);
      transpose_padded(steps_by_token[0], steps_by_token.pitch(), tokens, count, steps[0],
                       steps.pitch());

      for (int64_t h = 0; h < count; ++h) {
        const int64_t head = heads_.begin + h;
        x_.read(first, tokens, head * size, size, chunk.x);
        scale(steps[h], tokens, op_.A[head], log_decays.data());
        chunk.advance(states[h], log_decays.data(), steps[h], steps[h]);
        for (int64_t t = 0; t < tokens; ++t) finish(first + t, head, chunk.x[t], chunk.y[t]);
      }
    }
    states.write(after_);
  }

  const SsdScan& op_;
  const Range heads_;
  const int64_t group_column_, start_, end_, state_size_;
  const float* const before_;
  float* const after_;
  const Input x_, z_, B_, C_;
  const Output y_;
  const Buffer gate_;
};

// Scans in chunks of kTokens, or token by token if that is 0.
template <int kTokens>
void run_ssd(const SsdScan& op, const Context& context) {
  for_each_head_block(op, context,
                      [&](const HeadBlock& block) { SsdBlock(op, block).scan(kTokens); });
}

void run_ssd_replay(const Replay<SsdScan>& problem, const Context& context) {
  const SsdScan& op = problem.op;
  replay_head_blocks<SsdBlock>(problem, op.groups, op.head_dim * op.d_state, context);
}

void require_fp32_state(const SsdScan& op) {
  if (op.state.type != DType::kFloat32)
    throw InvalidArgument("SSDScan: state must be fp32 on a CPU, but is bf16");
}

}  // namespace

void ssd_replay(const Replay<SsdScan>& problem, const Context& context) {
  require_fp32_state(problem.op);
  static constexpr Candidate<Replay<SsdScan>, Context> kCandidates[] = {{"replay", run_ssd_replay}};
  run_best(kCandidates, problem, context);
}

void ssd_scan(const SsdScan& op, const Context& context) {
  require_fp32_state(op);

  // Longer chunks spend more on mixing tokens, and shorter ones on rewriting the state.
  static constexpr Candidate<SsdScan, Context> kCandidates[] = {
      {"chunks_of_32", run_ssd<32>, declines_chunks},
      {"chunks_of_16", run_ssd<16>, declines_chunks},
      {"chunks_of_64", run_ssd<64>, declines_chunks},
      {"steps", run_ssd<0>},
  };
  run_best(kCandidates, op, context);
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
