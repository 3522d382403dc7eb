// SelectiveScan and DirectionalScan. A task takes a block of channels through a whole sequence,
// once for each direction that it sums, with vectors along the channels. Its state and weights,
// transposed to put the channels last, stay in the L1 cache. A vector advances by a run of tokens
// at a time, whose exponentials are independent of each other. Those bound the kernel.
#include "cpu/simd/convert.h"
#include "cpu/simd/math.h"
#include "cpu/simd/transpose.h"
#include "cpu/tasks.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

constexpr int kScanRun = kRegisters / 4;  // tokens; each needs a sum and two temporaries

// A few numbers for each token of a run, such as B. They lie in slabs of one vector a token, so
// that a number of any token is at a constant distance from that of the first.
class RunScalars {
 public:
  RunScalars(DType type, const Rows& rows, int64_t group, int64_t size)
      : input_(type, rows), column_(group * size), size_(size), slabs_(kScanRun * padded(size)) {}

  HWY_INLINE void read(int place, int64_t token) const {
    for (int64_t n = 0; n < size_; n += kLanes) {
      const int64_t count = std::min(kLanes, size_ - n);
      float* to = &slabs_[n * kScanRun + place * kLanes];
      store(load(input_.view(token, column_ + n, count, to), count), to);
    }
  }
  HWY_INLINE void prefetch(int64_t token) const { input_.prefetch(token, column_, size_); }

  // Number n of the token in place t is at [t * kLanes].
  HWY_INLINE const float* operator[](int64_t n) const {
    return &slabs_[(n & -kLanes) * kScanRun + (n & (kLanes - 1))];
  }

 private:
  Input input_;
  int64_t column_, size_;
  Buffer slabs_;
};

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
        z_(op.type, op.z),
        earlier_(op.type, op.is_summed && group > 0 ? op.y : nullptr, op.y_stride()),
        y_(op.type, op.y, op.y_stride()),
        B_(op.type, op.B, group, op.d_state),
        C_(op.type, op.C, group, op.d_state),
        low_rank_(op.type, op.dt, group, op.dt_rank),
        A_(op.d_state, count_),
        state_(op.d_state, count_),
        dt_weight_(op.dt_rank, count_),
        constants_(3, count_),
        upcast_(op.type == DType::kFloat32 ? 0 : 4 * kScanRun, count_),
        factors_(2 * kScanRun * kLanes) {
    transpose_in(op.A, op.d_state, A_);
    if (op.dt_weight) transpose_in(op.dt_weight, op.dt_rank, dt_weight_);
    for (int64_t c = 0; c < count_; c += kLanes) {
      store(load_or(op.dt_bias, first_ + c, count_ - c, 0.0f), constants_[kBias] + c);
      store(load_or(op.D, first_ + c, count_ - c, 0.0f), constants_[kSkip] + c);
      Vec greatest = zeros();
      for (int64_t n = 0; kExp2IsCostly && n < op.d_state; ++n) {
        greatest = hn::Max(greatest, hn::Abs(load(A_[n] + c)));
      }
      store(greatest, constants_[kGreatestRate] + c);
    }
  }

  void scan(int64_t sequence) const {
    const int64_t size = op_.d_state, length = op_.sequences.length(sequence);
    if (const float* before = op_.state.before(op_.sequences, sequence)) {
      transpose_in(before, size, state_);
    } else {
      fill(state_[0], size * state_.pitch(), 0.0f);
    }
    const Walk walk = op_.directions.walk(group_, op_.sequences.begin(sequence), length);
    int64_t at = 0;
    for (; at + kScanRun <= length; at += kScanRun) scan_run<kScanRun>(walk, at, length);
    for (; at < length; ++at) scan_run<1>(walk, at, length);
    if (!op_.state.out) return;
    transpose(state_[0], state_.pitch(), size, count_,
              op_.state.after(op_.sequences, sequence) + first_ * size, size);
  }

 private:
  enum { kBias, kSkip, kGreatestRate };

  // One token's rows of the block, in fp32.
  struct TokenRows {
    const float *x, *dt, *z, *earlier;
    float* y;
  };

  void transpose_in(const float* by_channel, int64_t size, const Tile& to) const {
    transpose_padded(by_channel + first_ * size, size, count_, size, to[0], to.pitch());
  }

  template <int kCount>
  void scan_run(const Walk& walk, int64_t at, int64_t length) const {
    int64_t tokens[kCount], ahead[kCount];
    TokenRows rows[kCount];
    for (int t = 0; t < kCount; ++t) {
      tokens[t] = walk.token(at + t);
      ahead[t] = walk.token(std::min(at + t + kScanRun, length - 1));
      rows[t] = read(t, tokens[t]);
      B_.prefetch(ahead[t]);
      C_.prefetch(ahead[t]);
      if (op_.dt_weight) low_rank_.prefetch(ahead[t]);
    }
    for (int64_t c = 0; c < count_; c += kLanes) {
      // A block's rows are too far apart for the hardware prefetcher.
      for (int t = 0; c % kLineFloats == 0 && t < kCount; ++t) {
        prefetch(ahead[t], std::min(c + kLineFloats, count_) - 1);
        if (c == 0) prefetch(ahead[t], 0);
      }
      advance<kCount>(rows, c, count_ - c);
    }
    for (int t = 0; t < kCount; ++t) y_.commit(tokens[t], y_column_, count_, rows[t].y);
  }

  HWY_INLINE TokenRows read(int place, int64_t token) const {
    const auto scratch = [&](int row) { return x_.is_fp32() ? nullptr : upcast_[4 * place + row]; };
    B_.read(place, token);
    C_.read(place, token);
    low_rank_.read(place, token);
    return {x_.view(token, x_column_, count_, scratch(0)),
            op_.dt_weight ? nullptr : dt_.view(token, first_, count_, scratch(1)),
            z_ ? z_.view(token, y_column_, count_, scratch(2)) : nullptr,
            earlier_ ? earlier_.view(token, y_column_, count_, scratch(3)) : nullptr,
            y_.place(token, y_column_, scratch(3))};
  }

  HWY_INLINE void prefetch(int64_t token, int64_t c) const {
    const auto line = [&](const Input& input, int64_t column) {
      prefetch_line(reinterpret_cast<uintptr_t>(input.address(token, column + c)));
    };
    line(x_, x_column_);
    line(Input(op_.type, op_.y, op_.y_stride()), y_column_);
    if (!op_.dt_weight) line(dt_, first_);
    if (z_) line(z_, y_column_);
  }

  // Takes the vector of channels from c, of which `lanes` exist, through a run.
  template <int kCount>
  HWY_INLINE void advance(const TokenRows (&rows)[kCount], int64_t c, int64_t lanes) const {
    const Vec bias = load(constants_[kBias] + c), skip = load(constants_[kSkip] + c);
    auto step = op_.dt_weight ? SSMRT_EACH(bias)
                              : SSMRT_EACH(hn::Add(bias, load(rows[i].dt + c, lanes)));
    for (int64_t r = 0; r < op_.dt_rank; ++r) {
      const Vec weight = load(dt_weight_[r] + c);
      const float* low_rank = low_rank_[r];
      step = SSMRT_EACH(hn::MulAdd(weight, splat(low_rank[i * kLanes]), step[i]));
    }
    if (op_.dt_softplus) step = softplus(step);
    const auto x = SSMRT_EACH(load(rows[i].x + c, lanes));
    store(SSMRT_EACH(hn::Mul(step[i], splat(kLog2E))), factors_.data());
    store(SSMRT_EACH(hn::Mul(step[i], x[i])), factors_.data() + kCount * kLanes);

    auto y = SSMRT_EACH(hn::Mul(skip, x[i]));
    y = kExp2IsCostly && is_moderate(step, c) ? recur<true>(y, c) : recur<false>(y, c);
    if (z_) {
      const auto gate = silu(SSMRT_EACH(load(rows[i].z + c, lanes)));
      y = SSMRT_EACH(hn::Mul(y[i], gate[i]));
    }
    if (earlier_) y = SSMRT_EACH(hn::Add(y[i], load(rows[i].earlier + c, lanes)));
    SSMRT_UNROLL
    for (int t = 0; t < kCount; ++t) store(y[t], rows[t].y + c, lanes);
  }

  // Whether no decay of these channels can leave the range of normal floats.
  template <int kCount>
  HWY_INLINE bool is_moderate(const Bundle<kCount>& step, int64_t c) const {
    Vec greatest = zeros();
    SSMRT_UNROLL
    for (int t = 0; t < kCount; ++t) greatest = hn::Max(greatest, hn::Abs(step[t]));
    const Vec exponent = hn::Mul(greatest, load(constants_[kGreatestRate] + c));
    return hn::AllTrue(kTag, hn::Le(exponent, splat(125.0f / kLog2E)));
  }

  template <bool kModerate, int kCount>
  HWY_INLINE Bundle<kCount> recur(Bundle<kCount> y, int64_t c) const {
    const float *const steps = factors_.data(), *const weighted = steps + kCount * kLanes;
    const float* rates = A_[0] + c;
    float* state = state_[0] + c;
    const int64_t size = op_.d_state, pitch = A_.pitch();
    for (int64_t n = 0; n < size; n += kLanes) {
      const float *B = B_[n], *C = C_[n], *const end = B + std::min(kLanes, size - n);
      for (; B < end; ++B, ++C, rates += pitch, state += pitch) {
        const Vec rate = load(rates);
        const auto step = load<kCount>(steps);
        const auto decay = kModerate ? exp2_of_product(step, SSMRT_EACH(rate))
                                     : exp2(SSMRT_EACH(hn::Mul(step[i], rate)));
        Vec S = load(state);
        SSMRT_UNROLL
        for (int t = 0; t < kCount; ++t) {
          S = hn::MulAdd(decay[t], S, hn::Mul(load(weighted + t * kLanes), splat(B[t * kLanes])));
          y.vectors[t] = hn::MulAdd(S, splat(C[t * kLanes]), y[t]);
        }
        store(S, state);
      }
    }
    return y;
  }

  const DirectionalScan& op_;
  const int64_t group_, count_, first_, x_column_, y_column_;
  const Input x_, dt_, z_, earlier_;  // `earlier_` is the sum of the directions before this one
  const Output y_;
  const RunScalars B_, C_, low_rank_;
  const Tile A_, state_, dt_weight_, constants_, upcast_;
  const Buffer factors_;  // a run's time steps in units of ln 2, and then each step times x
};

}  // namespace

void directional_scan(const DirectionalScan& op, const Context& context) {
  constexpr int64_t kRoom = 6 << 10;  // floats: 24 KB of the L1 cache
  const int64_t together = op.is_summed ? op.groups : 1, apart = op.groups / together;
  const int64_t per_channel = 2 * op.d_state + op.dt_rank + 2 * kScanRun;
  const int64_t threads = useful_threads(
      context, 12.0 * (op.sequences.tokens + op.sequences.count) * op.channels * (op.d_state + 3));
  const Split lines = split_evenly(ceil_div(op.width, kLineFloats), kRoom / per_channel / kLineFloats,
                                   full_sequences(op.sequences) * apart, threads);
  parallel_for(context, threads, op.sequences.count * apart * lines.parts, [&](int64_t task) {
    const Range channels = lines[task % lines.parts].scaled(kLineFloats, op.width);
    const int64_t first = task / lines.parts % apart;
    for (int64_t group = first; group < first + together; ++group) {
      ChannelScan(op, group, channels).scan(task / lines.parts / apart);
    }
  });
}

void selective_scan(const SelectiveScan& op, const Context& context) {
  directional_scan(DirectionalScan::of(op), context);
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
