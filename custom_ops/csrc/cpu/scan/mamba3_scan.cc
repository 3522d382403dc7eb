// The Mamba-3 scan: the SSD core, with a separate B and C for each head.
//
// By the trapezoid rule, a token enters the state twice: at its own step and at the next. Both
// parts decay alike from then on. So later tokens see it with the sum of the two weights, and its
// own output sees it with only the first.
#include <cmath>

#include "cpu/gemm/matmul.h"
#include "cpu/scan/ssd_core.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/math.h"
#include "cpu/simd/rotary.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

// What the heads of a block share over a run of tokens, and their coefficients.
struct Mamba3Tokens {
  Mamba3Tokens(const Mamba3Scan& op, int64_t capacity, int64_t heads)
      : B(capacity * op.rank, op.d_state),
        C(capacity * op.rank, op.d_state),
        rates(capacity, op.pairs),
        step(capacity + 1, heads),
        log_decay(capacity + 1, heads),
        own(capacity + 1, heads) {}

  const Tile B, C;                  // (tokens * rank, d_state)
  const Tile rates;                 // (tokens, pairs): angle / pi for each unit of dt
  const Tile step, log_decay, own;  // (tokens + 1, heads); own is the trapezoid's first weight
};

class Mamba3Block {
 public:
  Mamba3Block(const Mamba3Scan& op, const HeadBlock& block)
      : op_(op),
        block_(block),
        heads_(block.heads),
        start_(op.sequences.begin(block.sequence)),
        end_(start_ + op.sequences.length(block.sequence)),
        state_size_(op.head_dim * op.d_state),
        before_(
            advanced(op.state.before(op.sequences, block.sequence), heads_.begin * state_size_)),
        after_(op.state.after(op.sequences, block.sequence) + heads_.begin * state_size_),
        angles_(op.angle_state.after(op.sequences, block.sequence)),
        last_k_(op.k_state.after(op.sequences, block.sequence)),
        last_x_(op.x_state.after(op.sequences, block.sequence)),
        x_(op.type, op.x),
        z_(op.type, op.z),
        y_(op.type, op.y, op.heads * op.head_dim),
        scratch_(2, op.head_dim) {}

  void scan(int64_t chunk_rows) const {
    // The three small states are copied to their outputs first, and updated there.
    adopt(op_.angle_state, 0, op_.pairs);
    adopt(op_.x_state, 0, op_.head_dim);
    for (int64_t r = 0; r < op_.rank; ++r) adopt(op_.k_state, r * op_.heads, op_.d_state);
    if (end_ == start_) return carry_over(before_, heads_.size() * state_size_, after_);
    chunk_rows == 0 || end_ - start_ <= kMostSteps / 2 ? scan_by_steps()
                                                       : scan_by_chunks(chunk_rows);
  }

 private:
  void adopt(const State& state, int64_t first_row, int64_t size) const {
    const int64_t at = (first_row + heads_.begin) * size;
    carry_over(advanced(state.before(op_.sequences, block_.sequence), at), heads_.size() * size,
               state.after(op_.sequences, block_.sequence) + at);
  }

  float* last_k(int64_t head, int64_t r) const {
    return last_k_ + (r * op_.heads + head) * op_.d_state;
  }

  void read_coefficients(int64_t token, float* steps, float* log_decays, float* owns) const {
    const int64_t count = heads_.size();
    Input(op_.type, op_.dt).read(token, heads_.begin, count, steps);
    Input(op_.type, op_.A).read(token, heads_.begin, count, log_decays);
    Input(op_.type, op_.trap).read(token, heads_.begin, count, owns);
    for (int64_t h = 0; h < count; h += kLanes) {
      Vec step = hn::Add(load(steps + h), load_or(op_.dt_bias, heads_.begin + h, count - h, 0.0f));
      if (op_.decay != Mamba3Scan::Decay::kNone) {
        const Vec a = load(log_decays + h), one = splat(1.0f);
        const Vec rate =
            op_.decay == Mamba3Scan::Decay::kSoftplus
                ? softplus(a)
                : hn::Add(at_least(a, 0.0f), hn::Div(one, hn::Sub(one, at_most(a, 0.0f))));
        step = softplus(step);
        store(hn::Neg(hn::Mul(at_least(rate, op_.A_floor), step)), log_decays + h);
      }
      store(step, steps + h);
      store(hn::Mul(sigmoid(load(owns + h)), step), owns + h);
    }
  }

  void read_rates(int64_t first, int64_t tokens, int64_t head, const Tile& rates) const {
    if (op_.pairs == 0) return;
    Input(op_.type, op_.angles).read(first, tokens, head * op_.pairs, op_.pairs, rates);
    for (int64_t t = 0; t < tokens; ++t) {
      for (int64_t j = 0; j < op_.pairs; j += kLanes) store(tanh(load(rates[t] + j)), rates[t] + j);
    }
  }

  // Also reads the coefficients of the token after the last, if there is one.
  void read_tokens(int64_t first, int64_t tokens, const Mamba3Tokens& to) const {
    for (int64_t row = 0; row < tokens * op_.rank; ++row) {
      const int64_t column = (row % op_.rank * op_.groups + block_.group) * op_.d_state;
      Input(op_.type, op_.B).read(first + row / op_.rank, column, op_.d_state, to.B[row]);
      Input(op_.type, op_.C).read(first + row / op_.rank, column, op_.d_state, to.C[row]);
    }
    if (!op_.angles_per_head) read_rates(first, tokens, 0, to.rates);
    for (int64_t t = 0; t <= tokens && first + t < end_; ++t) {
      read_coefficients(first + t, to.step[t], to.log_decay[t], to.own[t]);
    }
  }

  // Adds one head's biases to B and C and rotates them into `k` and `q`, advancing its angles.
  void rotate(int64_t first, int64_t tokens, int64_t h, const Mamba3Tokens& in, const Tile& k,
              const Tile& q) const {
    const int64_t head = heads_.begin + h, rank = op_.rank, size = op_.d_state;
    for (int64_t r = 0; r < rank; ++r) {
      add_to_rows(op_.B_bias + (head * rank + r) * size, in.B, r, tokens, k);
      add_to_rows(op_.C_bias + (head * rank + r) * size, in.C, r, tokens, q);
    }
    if (op_.angles_per_head) read_rates(first, tokens, head, in.rates);
    const Pairing pairing{op_.pairs, size / 2, op_.interleaved};
    for (int64_t j = 0; j < pairing.pairs; j += kLanes) {
      float* carried = angles_ + head * pairing.pairs + j;
      Vec angle = hn::Div(load(carried, pairing.pairs - j), splat(kPi));
      for (int64_t t = 0; t < tokens; ++t) {
        angle = wrap_half_turns(hn::MulAdd(load(in.rates[t] + j), splat(in.step[t][h]), angle));
        Vec sine, cosine;
        sin_cos_half_turns(angle, sine, cosine);
        for (int64_t row = t * rank; row < (t + 1) * rank; ++row) {
          pairing.rotate(k[row], j, cosine, sine);
          pairing.rotate(q[row], j, cosine, sine);
        }
      }
      store(hn::Mul(angle, splat(kPi)), carried, pairing.pairs - j);
    }
  }

  // to = from + bias, in each token's row of rank r.
  void add_to_rows(const float* bias, const Tile& from, int64_t r, int64_t tokens,
                   const Tile& to) const {
    const int64_t size = op_.d_state, step = op_.rank * from.pitch();
    for (int64_t n = 0; n < size; n += kLanes) {
      const Vec addend = load(bias + n, size - n);
      const float* source = from[r] + n;
      float* target = to[r] + n;
      for (int64_t i = 0; i < tokens * step; i += step)
        store(hn::Add(load(source + i), addend), target + i);
    }
  }

  // One row of `v`, from `row` on, for each rank: weight * x * mimo_x.
  HWY_INLINE void spread(const float* x, int64_t head, float weight, const Tile& v,
                         int64_t row) const {
    const int64_t size = op_.head_dim;
    for (int64_t r = 0; r < op_.rank; ++r) {
      const float* mimo = advanced(op_.mimo_x, (head * op_.rank + r) * size);
      float* to = v[row + r];
      for (int64_t p = 0; p < size; p += kLanes) {
        const Vec value = hn::Mul(load(x + p, size - p), load_or(mimo, p, size - p, 1.0f));
        store(hn::Mul(value, splat(weight)), to + p);
      }
    }
  }

  // Skip connection, norm and gate of each rank, from `row` on; writes their weighted sum.
  void finish(int64_t token, int64_t head, const Tile& v, const Tile& scanned, int64_t row) const {
    const int64_t size = op_.head_dim, column = head * size;
    const float* z = z_ ? z_.view(token, column, size, scratch_[0]) : nullptr;
    const float* norm_weight = advanced(op_.norm_weight, column);
    const Vec skip = splat(op_.D ? op_.D[head] : 0.0f);
    float* out = y_.place(token, column, scratch_[1]);
    for (int64_t r = 0; r < op_.rank; ++r) {
      const float *value = v[row + r], *output = scanned[row + r];
      const auto with_skip = [&](int64_t p, int64_t lanes) SSMRT_INLINE_LAMBDA {
        return hn::MulAdd(skip, load(value + p, lanes), load(output + p, lanes));
      };
      Vec inverse_rms = zeros();
      if (norm_weight) {
        Vec squares = zeros();
        for (int64_t p = 0; p < size; p += kLanes) {
          const Vec o = with_skip(p, size - p);
          squares = hn::MulAdd(o, o, squares);
        }
        inverse_rms =
            splat(1.0f / std::sqrt(sum_lanes(squares) / static_cast<float>(size) + op_.eps));
      }
      const float* mimo_z = advanced(op_.mimo_z, (head * op_.rank + r) * size);
      const float* mimo_o = advanced(op_.mimo_o, (head * op_.rank + r) * size);
      for_each_vector(size, [&](int64_t p, int64_t lanes) SSMRT_INLINE_LAMBDA {
        Vec o = with_skip(p, lanes);
        if (norm_weight) o = hn::Mul(hn::Mul(o, inverse_rms), load(norm_weight + p, lanes));
        if (z) o = hn::Mul(o, silu(hn::Mul(load(z + p, lanes), load_or(mimo_z, p, lanes, 1.0f))));
        if (mimo_o) o = hn::Mul(o, load(mimo_o + p, lanes));
        store(r > 0 ? hn::Add(o, load(out + p, lanes)) : o, out + p, lanes);
      });
    }
    y_.commit(token, column, size, out);
  }

  // Saves a token's x and rotated B, which starts at `row` of `k`, for the next token's trapezoid
  // rule.
  void remember(int64_t token, int64_t head, const Tile& k, int64_t row) const {
    const int64_t size = op_.head_dim;
    for (int64_t r = 0; r < op_.rank; ++r) std::copy_n(k[row + r], op_.d_state, last_k(head, r));
    std::copy_n(x_.view(token, head * size, size, scratch_[0]), size, last_x_ + head * size);
  }

  void scan_by_steps() const {
    const int64_t rank = op_.rank, size = op_.head_dim;
    const Mamba3Tokens in(op_, 1, heads_.size());
    // The rows of this token, and then those of the previous one.
    const Tile k(2 * rank, op_.d_state), weighted(2 * rank, size);
    const Tile q(rank, op_.d_state), v(rank, size), scanned(rank, size);
    const SsdStep step{size, op_.d_state, 2 * rank, rank, weighted, k, q, scanned};
    for (int64_t t = start_; t < end_; ++t) {
      read_tokens(t, 1, in);
      for (int64_t h = 0; h < heads_.size(); ++h) {
        const int64_t head = heads_.begin + h;
        const float decay = std::exp(in.log_decay[0][h]), own = in.own[0][h];
        rotate(t, 1, h, in, k, q);
        upcast(DType::kFloat32, last_k(head, 0), op_.heads * op_.d_state, rank, op_.d_state,
               k[rank], k.pitch());
        const float* x = x_.view(t, head * size, size, scratch_[0]);
        spread(x, head, 1.0f, v, 0);
        spread(x, head, own, weighted, 0);
        spread(last_x_ + head * size, head, decay * (in.step[0][h] - own), weighted, rank);
        step(decay, advanced(t == start_ ? before_ : after_, h * state_size_),
             after_ + h * state_size_);
        finish(t, head, v, scanned, 0);
        remember(t, head, k, 0);
      }
    }
  }

  void scan_by_chunks(int64_t chunk_rows) const {
    const int64_t rank = op_.rank, size = op_.head_dim;
    const int64_t capacity = std::max<int64_t>(1, chunk_rows / rank);
    SsdStates states(heads_.size(), size, op_.d_state);
    SsdChunk chunk(capacity, rank, size, op_.d_state);
    const Mamba3Tokens in(op_, capacity, heads_.size());
    const Tile coefficients(3, capacity);
    float *const a = coefficients[0], *const w = coefficients[1], *const g = coefficients[2];
    fill(a, capacity, 0.0f);

    states.read(before_);
    for (int64_t first = start_; first < end_; first += capacity) {
      const int64_t tokens = std::min(capacity, end_ - first);
      read_tokens(first, tokens, in);
      for (int64_t h = 0; h < heads_.size(); ++h) {
        const int64_t head = heads_.begin + h;
        if (first == start_ && before_) {  // the second weight of the token before this call
          spread(last_x_ + head * size, head, in.step[0][h] - in.own[0][h], chunk.x, 0);
          multiply(op_.d_state, size, rank, transposed(last_k(head, 0), op_.heads * op_.d_state),
                   chunk.x[0], chunk.x.pitch(), states[h], states.pitch(), {Onto::kOld});
        }
        for (int64_t t = 0; t < tokens; ++t) {
          a[t] = in.log_decay[t][h];
          g[t] = in.own[t][h];
          w[t] = first + t + 1 < end_ ? g[t] + (in.step[t + 1][h] - in.own[t + 1][h]) : g[t];
          spread(x_.view(first + t, head * size, size, scratch_[0]), head, 1.0f, chunk.x, t * rank);
        }
        rotate(first, tokens, h, in, chunk.b, chunk.c);
        chunk.correlate(tokens);
        chunk.advance(states[h], a, w, g);
        for (int64_t t = 0; t < tokens; ++t) finish(first + t, head, chunk.x, chunk.y, t * rank);
        if (first + tokens == end_) remember(end_ - 1, head, chunk.b, (tokens - 1) * rank);
      }
    }
    states.write(after_);
  }

  const Mamba3Scan& op_;
  const HeadBlock block_;
  const Range heads_;
  const int64_t start_, end_, state_size_;
  const float* const before_;
  float *const after_, *const angles_, *const last_k_, *const last_x_;
  const Input x_, z_;
  const Output y_;
  const Tile scratch_;
};

// Scans in chunks of about kRows rows, or token by token if that is 0.
template <int kRows>
void run_mamba3(const Mamba3Scan& op, const Context& context) {
  for_each_head_block(op, context,
                      [&](const HeadBlock& block) { Mamba3Block(op, block).scan(kRows); });
}

}  // namespace

void mamba3_scan(const Mamba3Scan& op, const Context& context) {
  // Each head has its own C B^T, which favours shorter chunks than Mamba-2's.
  static constexpr Candidate<Mamba3Scan, Context> kCandidates[] = {
      {"chunks_of_16", run_mamba3<16>, declines_chunks},
      {"chunks_of_32", run_mamba3<32>, declines_chunks},
      {"steps", run_mamba3<0>},
  };
  run_best(kCandidates, op, context);
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
