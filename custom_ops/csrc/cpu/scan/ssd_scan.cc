// A task takes a few heads of one group through a whole sequence, so their states never leave the
// cache and they share each chunk's C B^T. Short sequences update the pool directly instead.
#include <cmath>

#include "core/call.h"
#include "cpu/gemm/matmul.h"
#include "cpu/scan/ssd_bf16_chunk.h"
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
        x_(op.type, in_order(op.x)),
        z_(op.type, in_order(op.z)),
        B_(op.type, in_order(op.B)),
        C_(op.type, in_order(op.C)),
        y_(op.type, const_cast<void*>(y_in_order().data), y_in_order().stride),
        gate_(op.head_dim) {}

  // make_chunk() gives an SsdChunk, or its like, for `chunk_size` tokens.
  template <class MakeChunk>
  void scan(int64_t chunk_size, const MakeChunk& make_chunk) const {
    if (end_ == start_) return carry_over(before_, heads_.size() * state_size_, after_);
    chunk_size == 0 || end_ - start_ <= kMostSteps ? scan_by_steps()
                                                   : scan_by_chunks(chunk_size, make_chunk());
  }

  // S = decay S0 + sum_i x_i b_i^T, with each x weighted by its time step and its decay since.
  // Unless S is written, y = decay (S0 c) + sum_i (b_i . c) x_i needs no store to the state.
  void step_deferred(const DeferredSsdStep& step) const {
    const int64_t size = op_.head_dim, d_state = op_.d_state, count = step.count;
    const Tile x(count + 1, size), y(1, size), b(count, d_state), c(1, d_state);
    const Tile steps(count, heads_.size()), scores(1, count);
    for (int64_t i = 0; i < count; ++i) {
      Input(op_.type, step.tokens[i].B).read(0, group_column_, d_state, b[i]);
      read_steps(step.tokens[i].dt, 0, steps[i]);
    }
    C_.read(start_, group_column_, d_state, c[0]);
    dot_rows(1, count, d_state, c[0], 0, b[0], b.pitch(), scores[0], 0);
    for (int64_t h = 0; h < heads_.size(); ++h) {
      const int64_t head = heads_.begin + h;
      float log_decay = 0, decay = 1;
      for (int64_t i = count - 1; i >= 0; --i) {
        Input(op_.type, step.tokens[i].x).read(0, head * size, size, x[i]);
        scale(x[i], size, steps[i][h] * decay, x[i]);
        decay = std::exp(log_decay += steps[i][h] * op_.A[head]);
      }
      const SsdStep whole{size, d_state, count, 1, x, b, c, y};
      if (step.writes) {
        whole(decay, before_ + h * state_size_, after_ + h * state_size_);
      } else {
        whole.read(before_ + h * state_size_);
        multiply(1, size, count, as_is(scores[0], 0), x[0], x.pitch(), y[0], 0,
                 {Onto::kScaled, &decay});
      }
      x_.read(start_, head * size, size, x[count]);
      finish(start_, head, x[count], y[0]);
    }
  }

 private:
  // In reverse, rows start_ to end_ of the result are the sequence's tokens from last to first.
  Rows in_order(const Rows& rows) const {
    if (!op_.reverse || !rows.data) return rows;
    return {Input(op_.type, rows).address(start_ + end_ - 1, 0), -rows.stride};
  }
  Rows y_in_order() const { return in_order({op_.y, op_.heads * op_.head_dim}); }

  // The time step of each of the block's heads at one token.
  void read_steps(int64_t token, float* steps) const { read_steps(in_order(op_.dt), token, steps); }
  void read_steps(const Rows& dt, int64_t token, float* steps) const {
    const int64_t count = heads_.size();
    Input(op_.type, dt).read(token, heads_.begin, count, steps);
    for (int64_t h = 0; h < count; h += kLanes) {
      const Vec bias = load_or(op_.dt_bias, heads_.begin + h, count - h, 0.0f);
      store(time_step(load(steps + h), bias), steps + h);
    }
  }

  HWY_INLINE Vec time_step(Vec dt, Vec bias) const {
    const Vec step = op_.dt_softplus ? softplus(hn::Add(dt, bias)) : hn::Add(dt, bias);
    return at_most(at_least(step, op_.dt_min), op_.dt_max);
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

  void correlate(SsdChunk& chunk, int64_t first, int64_t tokens) const {
    B_.read(first, tokens, group_column_, op_.d_state, chunk.b);
    C_.read(first, tokens, group_column_, op_.d_state, chunk.c);
    chunk.correlate(tokens);
  }

#if SSMRT_AMX
  void correlate(SsdBf16Chunk& chunk, int64_t first, int64_t tokens) const {
    chunk.correlate({B_.address(first, group_column_), B_.stride()},
                    {C_.address(first, group_column_), C_.stride()}, tokens);
  }
#endif

  // A head's columns of consecutive tokens are too far apart for the hardware's prefetcher.
  HWY_INLINE void prefetch(int64_t token, int64_t head) const {
    if (token >= end_) return;
    x_.prefetch(token, head * op_.head_dim, op_.head_dim);
    y_.prefetch(token, head * op_.head_dim, op_.head_dim);
    if (head > heads_.begin) return;
    B_.prefetch(token, group_column_, op_.d_state);
    C_.prefetch(token, group_column_, op_.d_state);
    Input(op_.type, in_order(op_.dt)).prefetch(token, head, heads_.size());
  }

  template <class Chunk>
  void scan_by_chunks(int64_t capacity, Chunk chunk) const {
    const int64_t count = heads_.size(), size = op_.head_dim;
    SsdStates states(count, size, op_.d_state);
    const Tile steps_by_token(capacity, count), steps(count, capacity);
    const Buffer log_decays(capacity);

    states.read(before_);
    for (int64_t first = start_; first < end_; first += capacity) {
      const int64_t tokens = std::min(capacity, end_ - first);
      correlate(chunk, first, tokens);
      Input(op_.type, in_order(op_.dt)).read(first, tokens, heads_.begin, count, steps_by_token);
      transpose_padded(steps_by_token[0], steps_by_token.pitch(), tokens, count, steps[0],
                       steps.pitch());

      for (int64_t h = 0; h < count; ++h) {
        const int64_t head = heads_.begin + h;
        x_.read(first, tokens, head * size, size, chunk.x);
        const Vec bias = splat(op_.dt_bias ? op_.dt_bias[head] : 0.0f);
        for (int64_t t = 0; t < tokens; t += kLanes)
          store(time_step(load(steps[h] + t), bias), steps[h] + t);
        scale(steps[h], tokens, op_.A[head], log_decays.data());
        chunk.advance(states[h], log_decays.data(), steps[h], steps[h]);
        for (int64_t t = first; t < first + tokens; ++t) {
          finish(t, head, chunk.x[t - first], chunk.y[t - first]);
          h + 1 < count ? prefetch(t, head + 1) : prefetch(t + capacity, heads_.begin);
        }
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

void scan_in_fp32(const SsdScan& op, int64_t tokens, const Context& context) {
  const auto make_chunk = [&] { return SsdChunk(tokens, 1, op.head_dim, op.d_state); };
  for_each_head_block(
      op, context, [&](const HeadBlock& block) { SsdBlock(op, block).scan(tokens, make_chunk); });
}

// Scans in chunks of kTokens, or token by token if that is 0.
template <int kTokens>
void run_ssd(const SsdScan& op, const Context& context) {
  scan_in_fp32(op, kTokens, context);
}

#if SSMRT_AMX
void scan_in_bf16(const SsdScan& op, Bf16Product product, const Context& context) {
  constexpr int64_t kTokens = 2 * kBlockSide;
  const auto make_chunk = [&] { return SsdBf16Chunk(kTokens, op.head_dim, op.d_state, product); };
  for_each_head_block(
      op, context, [&](const HeadBlock& block) { SsdBlock(op, block).scan(kTokens, make_chunk); });
}

template <Bf16Product kProduct>
constexpr Candidate<SsdScan, Context> ssd_by_blocks() {
  const auto run = [](const SsdScan& op, const Context& context) {
    scan_in_bf16(op, kProduct, context);
  };
  const auto declines = [](const SsdScan& op, const Context& context) -> std::optional<Declined> {
    if (op.type != DType::kBFloat16) return Declined::kType;
    if (op.head_dim % kBlockSide || op.d_state % kBlockSide) return Declined::kShape;
    if (const auto declined = declines_chunks(op, context)) return declined;
    return needs_instructions<kProduct>(op, context);
  };
  const auto suits = [](const SsdScan&, const Context&) { return kProduct == Bf16Product::kAmx; };
  return {name_of(kProduct), run, declines, suits};
}
#endif

}  // namespace

void deferred_ssd_step(const DeferredSsdStep& step, const Context& context) {
  for_each_head_block(step.op, context, [&](const HeadBlock& block) {
    SsdBlock(step.op, block).step_deferred(step);
  });
}

void ssd_scan(const SsdScan& op, const Context& context) {
  if (op.state.type != DType::kFloat32)
    throw InvalidArgument("SSDScan: state must be fp32 on a CPU, but is bf16");

  // Longer chunks spend more on mixing tokens, and shorter ones on rewriting the state.
  static constexpr Candidate<SsdScan, Context> kCandidates[] = {
      SSMRT_BF16_CANDIDATES(ssd_by_blocks){"chunks_of_32", run_ssd<32>, declines_chunks},
      {"chunks_of_16", run_ssd<16>, declines_chunks},
      {"chunks_of_64", run_ssd<64>, declines_chunks},
      {"steps", run_ssd<0>},
  };
  run_best(kCandidates, op, context);
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
