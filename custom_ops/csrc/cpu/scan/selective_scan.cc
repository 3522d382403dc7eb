// SelectiveScan and DirectionalScan. A task takes a block of channels through a whole sequence,
// once for each direction that it sums, with vectors along the channels. Its state and weights,
// transposed to put the channels last, stay in the L1 cache. The exponential for each element of
// the state bounds the kernel.
#include "cpu/simd/convert.h"
#include "cpu/simd/math.h"
#include "cpu/simd/transpose.h"
#include "cpu/tasks.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

// One direction's scan of a block of channels.
class ChannelScan {
 public:
  // `channels` count from the first of the group.
  ChannelScan(const DirectionalScan& op, int64_t group, Range channels)
      : op_(op),
        group_(group),
        count_(channels.size()),
        first_(group * op.width + channels.begin),
        x_column_(op.x_column(group) + channels.begin),
        y_column_(op.y_column(group) + channels.begin),
        x_(op.type, op.x),
        dt_(op.type, op.dt),
        B_(op.type, op.B),
        C_(op.type, op.C),
        z_(op.type, !op.is_summed || group + 1 == op.groups ? op.z : Rows{}),
        earlier_(op.type, op.is_summed && group > 0 ? op.y : nullptr, op.y_stride()),
        y_(op.type, op.y, op.y_stride()),
        A_(op.d_state, count_),
        state_(op.d_state, count_),
        dt_weight_(op.dt_rank, count_),
        rows_(kRowCount, count_),
        selections_(3, std::max(op.d_state, op.dt_rank)) {
    transpose_in(op.A, op.d_state, A_);
    if (op.dt_weight) transpose_in(op.dt_weight, op.dt_rank, dt_weight_);
    for (int64_t c = 0; c < count_; c += kLanes) {
      store(load_or(op.dt_bias, first_ + c, count_ - c, 0.0f), rows_[kBias] + c);
      store(load_or(op.D, first_ + c, count_ - c, 0.0f), rows_[kSkip] + c);
      Vec greatest = zeros();
      for (int64_t n = 0; kExp2IsCostly && n < op.d_state; ++n) {
        greatest = hn::Max(greatest, hn::Abs(load(A_[n] + c)));
      }
      store(greatest, rows_[kGreatestRate] + c);
    }
  }

  void scan(int64_t sequence) const {
    constexpr int kAhead = 4;  // tokens to prefetch; rows are too far apart for the hardware to
    const int64_t size = op_.d_state, length = op_.sequences.length(sequence);
    if (const float* before = op_.state.before(op_.sequences, sequence)) {
      transpose_in(before, size, state_);
    } else {
      fill(state_[0], size * state_.pitch(), 0.0f);
    }
    const Walk walk = op_.directions.walk(group_, op_.sequences.begin(sequence), length);
    for (int64_t at = 0; at < length; ++at) {
      scan_token(walk.token(at), walk.token(std::min(at + kAhead, length - 1)));
    }
    if (!op_.state.out) return;
    transpose(state_[0], state_.pitch(), size, count_,
              op_.state.after(op_.sequences, sequence) + first_ * size, size);
  }

 private:
  // The channels' constants, and room for a token's inputs in fp32.
  enum { kBias, kSkip, kGreatestRate, kX, kDt, kZ, kY, kRowCount };

  struct Token {
    const float *x, *dt, *B, *C, *z, *earlier;
    float* y;
    int64_t ahead;  // a token that will soon be read
  };

  void transpose_in(const float* by_channel, int64_t size, const Tile& to) const {
    transpose_padded(by_channel + first_ * size, size, count_, size, to[0], to.pitch());
  }

  HWY_INLINE void scan_token(int64_t t, int64_t ahead) const {
    const int64_t size = op_.d_state, rank = op_.dt_rank;
    const Token token = {x_.view(t, x_column_, count_, rows_[kX]),
                         rank ? dt_.view(t, group_ * rank, rank, selections_[0])
                              : dt_.view(t, first_, count_, rows_[kDt]),
                         B_.view(t, group_ * size, size, selections_[1]),
                         C_.view(t, group_ * size, size, selections_[2]),
                         z_ ? z_.view(t, y_column_, count_, rows_[kZ]) : nullptr,
                         earlier_ ? earlier_.view(t, y_column_, count_, rows_[kY]) : nullptr,
                         y_.place(t, y_column_, rows_[kY]),
                         ahead};
    B_.prefetch(ahead, group_ * size, size);
    C_.prefetch(ahead, group_ * size, size);
    if (rank) dt_.prefetch(ahead, group_ * rank, rank);
    // Several vectors at once hide the exponential's latency and share the loads of B and C.
    int64_t c = 0;
    for (; c + (kBundle - 1) * kLanes < count_; c += kBundle * kLanes) advance<kBundle>(token, c);
    for (; c + kLanes < count_; c += 2 * kLanes) advance<2>(token, c);
    if (c < count_) advance<1>(token, c);
    y_.commit(t, y_column_, count_, token.y);
  }

  template <int kCount>
  HWY_INLINE void advance(const Token& token, int64_t c) const {
    const int64_t lanes = std::min(kCount * kLanes, count_ - c);
    x_.prefetch(token.ahead, x_column_ + c, lanes);
    y_.prefetch(token.ahead, y_column_ + c, lanes);
    if (z_) z_.prefetch(token.ahead, y_column_ + c, lanes);
    if (!op_.dt_rank) dt_.prefetch(token.ahead, first_ + c, lanes);

    auto step = op_.dt_rank ? project<kCount>(token.dt, c) : load<kCount>(token.dt + c, lanes);
    step = SSMRT_EACH(hn::Add(step[i], load(rows_[kBias] + c + i * kLanes)));
    if (op_.dt_softplus) step = softplus(step);
    const auto x = load<kCount>(token.x + c, lanes);
    const auto weighted = SSMRT_EACH(hn::Mul(step[i], x[i]));
    step = SSMRT_EACH(hn::Mul(step[i], splat(kLog2E)));

    auto y = SSMRT_EACH(hn::Mul(load(rows_[kSkip] + c + i * kLanes), x[i]));
    if (kExp2IsCostly && is_moderate(step, c)) {
      recur<true>(token, c, step, weighted, y);
    } else {
      recur<false>(token, c, step, weighted, y);
    }
    if (token.earlier) {
      const auto earlier = load<kCount>(token.earlier + c, lanes);
      y = SSMRT_EACH(hn::Add(y[i], earlier[i]));
    }
    store(token.z ? gated(y, token.z + c, lanes) : y, token.y + c, lanes);
  }

  // Even and odd ranks have sums of their own, which halves the chain of additions.
  template <int kCount>
  HWY_INLINE Bundle<kCount> project(const float* low_rank, int64_t c) const {
    auto even = SSMRT_EACH(zeros()), odd = even;
    const auto add = [&](const Bundle<kCount>& sum, int64_t r) SSMRT_INLINE_LAMBDA {
      const auto weights = load<kCount>(dt_weight_[r] + c);
      return SSMRT_EACH(hn::MulAdd(weights[i], splat(low_rank[r]), sum[i]));
    };
    int64_t r = 0;
    for (; r + 1 < op_.dt_rank; r += 2) even = add(even, r), odd = add(odd, r + 1);
    if (r < op_.dt_rank) even = add(even, r);
    return SSMRT_EACH(hn::Add(even[i], odd[i]));
  }

  // Whether no decay of these channels can leave the range of normal floats.
  template <int kCount>
  HWY_INLINE bool is_moderate(const Bundle<kCount>& step, int64_t c) const {
    const auto rates = load<kCount>(rows_[kGreatestRate] + c);
    Vec exponent = zeros();
    SSMRT_UNROLL
    for (int i = 0; i < kCount; ++i)
      exponent = hn::Max(exponent, hn::Mul(hn::Abs(step[i]), rates[i]));
    return hn::AllTrue(kTag, hn::Le(exponent, splat(125.0f)));
  }

  // `step` is in units of ln 2, and `weighted` is the time step times x.
  template <bool kModerate, int kCount>
  HWY_INLINE void recur(const Token& token, int64_t c, const Bundle<kCount>& step,
                        const Bundle<kCount>& weighted, Bundle<kCount>& y) const {
    const float *rates = A_[0] + c, *const B = token.B, *const C = token.C;
    float* state = state_[0] + c;
    const int64_t size = op_.d_state, pitch = A_.pitch();
    for (int64_t n = 0; n < size; ++n, rates += pitch, state += pitch) {
      const auto rate = load<kCount>(rates);
      const auto decay =
          kModerate ? exp2_of_product(step, rate) : exp2(SSMRT_EACH(hn::Mul(step[i], rate[i])));
      const Vec writer = splat(B[n]), reader = splat(C[n]);
      const auto updated =
          SSMRT_EACH(hn::MulAdd(decay[i], load(state + i * kLanes), hn::Mul(weighted[i], writer)));
      store(updated, state);
      y = SSMRT_EACH(hn::MulAdd(updated[i], reader, y[i]));
    }
  }

  const DirectionalScan& op_;
  const int64_t group_, count_, first_, x_column_, y_column_;
  const Input x_, dt_, B_, C_;
  const Input z_, earlier_;  // the last direction applies the gate; each adds to those before it
  const Output y_;
  const Tile A_, state_, dt_weight_, rows_, selections_;
};

}  // namespace

void directional_scan(const DirectionalScan& op, const Context& context) {
  constexpr int64_t kUnit = 2 * kLanes, kRoom = 6 << 10;  // floats: 24 KB of the L1 cache
  const int64_t together = op.is_summed ? op.groups : 1, apart = op.groups / together;
  const int64_t threads = useful_threads(
      context, 12.0 * (op.sequences.tokens + op.sequences.count) * op.channels * (op.d_state + 3));
  const int64_t most = kRoom / (2 * op.d_state + op.dt_rank) / (2 * kUnit) * 2;
  const Split units =
      split_evenly(ceil_div(op.width, kUnit), most, full_sequences(op.sequences) * apart, threads);
  parallel_for(context, threads, op.sequences.count * apart * units.parts, [&](int64_t task) {
    const Range channels = units[task % units.parts].scaled(kUnit, op.width);
    const int64_t first = task / units.parts % apart;
    for (int64_t group = first; group < first + together; ++group) {
      ChannelScan(op, group, channels).scan(task / units.parts / apart);
    }
  });
}

void selective_scan(const SelectiveScan& op, const Context& context) {
  directional_scan(DirectionalScan::of(op), context);
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
