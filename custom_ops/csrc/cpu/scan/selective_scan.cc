// A task takes a block of one group's channels through a whole sequence, with vectors along the
// channels. Its state and A, transposed to (d_state, channels), stay in the L1 cache. The
// exponential for each element of the state bounds the kernel.
#include "cpu/simd/convert.h"
#include "cpu/simd/math.h"
#include "cpu/simd/transpose.h"
#include "cpu/tasks.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

// A block's A and state, with `pitch` floats in a row, and one token's inputs.
struct SelectiveToken {
  int64_t d_state, pitch;
  const float* A;
  float* state;
  const float *B, *C;
  const float* step;      // the time step, in units of ln 2
  const float* weighted;  // the time step times x
  float* y;               // added to
};

// Several vectors at once hide the exponential's latency and share the loads of B and C.
template <int kCount, bool kModerate = false>
HWY_INLINE void recur(const SelectiveToken token, int64_t c) {
  const auto step = load<kCount>(token.step + c);
  auto y = load<kCount>(token.y + c);
  for (int64_t n = 0, at = c; n < token.d_state; ++n, at += token.pitch) {
    const auto rate = load<kCount>(token.A + at);
    const auto decay =
        kModerate ? exp2_of_product(step, rate) : exp2(SSMRT_EACH(hn::Mul(step[i], rate[i])));
    const Vec b = splat(token.B[n]), reader = splat(token.C[n]);
    const auto updated = SSMRT_EACH(hn::MulAdd(decay[i], load(token.state + at + i * kLanes),
                                               hn::Mul(load(token.weighted + c + i * kLanes), b)));
    store(updated, token.state + at);
    y = SSMRT_EACH(hn::MulAdd(updated[i], reader, y[i]));
  }
  store(y, token.y + c);
}

// The greatest |A| of each channel.
void find_strongest(const Tile& A, int64_t d_state, int64_t channels, float* strongest) {
  for (int64_t c = 0; c < channels; c += kLanes) {
    Vec greatest = zeros();
    for (int64_t n = 0; n < d_state; ++n) greatest = hn::Max(greatest, hn::Abs(load(A[n] + c)));
    store(greatest, strongest + c);
  }
}

// Whether no decay of these channels can leave the range of normal floats.
template <int kVectors>
HWY_INLINE bool is_moderate(const float* steps, const float* strongest) {
  Vec exponent = zeros();
  SSMRT_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    exponent =
        hn::Max(exponent, hn::Mul(hn::Abs(load(steps + v * kLanes)), load(strongest + v * kLanes)));
  }
  return hn::AllTrue(kTag, hn::Le(exponent, splat(125.0f)));
}

void scan_channels(const SelectiveScan op, int64_t sequence, int64_t group, Range channels) {
  const int64_t first = channels.begin, count = channels.size(), size = op.d_state;
  const int64_t start = op.sequences.begin(sequence), length = op.sequences.length(sequence);
  const Input x(op.type, op.x), dt(op.type, op.dt), z(op.type, op.z);
  const Input B(op.type, op.B), C(op.type, op.C);
  const Output y(op.type, op.y, op.channels);
  const Tile A(size, count), state(size, count), rows(6, count), projections(2, size);
  float *const steps = rows[0], *const weighted = rows[1], *const sums = rows[2],
               *const strongest = rows[3], *const bias = rows[4], *const skip = rows[5];
  for (int64_t c = 0; c < count; c += kLanes) {
    store(load_or(op.dt_bias, first + c, count - c, 0.0f), bias + c);
    store(load_or(op.D, first + c, count - c, 0.0f), skip + c);
  }

  transpose_padded(op.A + first * size, size, count, size, A[0], A.pitch());
  if (kExp2IsCostly) find_strongest(A, size, count, strongest);
  if (const float* before = op.state.before(op.sequences, sequence)) {
    transpose_padded(before + first * size, size, count, size, state[0], state.pitch());
  } else {
    fill(state[0], size * state.pitch(), 0.0f);
  }

  const auto token_at = [&](int64_t i) { return start + (op.reverse ? length - 1 - i : i); };
  for (int64_t i = 0; i < length; ++i) {
    const int64_t t = token_at(i), ahead = token_at(std::min(i + 2, length - 1));
    const float* input = x.view(t, first, count, weighted);
    const float* raw_step = dt.view(t, first, count, steps);
    for_each_bundle(count, [&](auto vectors, int64_t c, int64_t lanes) SSMRT_INLINE_LAMBDA {
      constexpr int kCount = vectors;
      const auto raw = load<kCount>(raw_step + c, lanes);
      auto step = SSMRT_EACH(hn::Add(raw[i], load(bias + c + i * kLanes)));
      if (op.dt_softplus) step = softplus(step);
      const auto u = load<kCount>(input + c, lanes);
      store(SSMRT_EACH(hn::Mul(step[i], splat(kLog2E))), steps + c);
      store(SSMRT_EACH(hn::Mul(step[i], u[i])), weighted + c);
      store(SSMRT_EACH(hn::Mul(load(skip + c + i * kLanes), u[i])), sums + c);
    });

    const SelectiveToken token{size,
                               A.pitch(),
                               A[0],
                               state[0],
                               B.view(t, group * size, size, projections[0]),
                               C.view(t, group * size, size, projections[1]),
                               steps,
                               weighted,
                               sums};
    int64_t c = 0;
    for (; c + kBundle * kLanes <= count; c += kBundle * kLanes) {
      // A block's rows are too far apart for the hardware prefetcher.
      x.prefetch(ahead, first + c, kBundle * kLanes);
      dt.prefetch(ahead, first + c, kBundle * kLanes);
      y.prefetch(ahead, first + c, kBundle * kLanes);
      if (z) z.prefetch(ahead, first + c, kBundle * kLanes);
      if (kExp2IsCostly && is_moderate<kBundle>(steps + c, strongest + c)) {
        recur<kBundle, true>(token, c);
      } else {
        recur<kBundle>(token, c);
      }
    }
    for (; c < count; c += kLanes) recur<1>(token, c);

    if (z) {
      const float* gate = z.view(t, first, count, steps);
      float* out = y.place(t, first, sums);
      for_each_bundle(count, [&](auto vectors, int64_t c, int64_t lanes) SSMRT_INLINE_LAMBDA {
        store(gated(load<vectors>(sums + c), gate + c, lanes), out + c, lanes);
      });
      y.commit(t, first, count, out);
    } else {
      y.write(t, first, count, sums);
    }
  }
  transpose(state[0], state.pitch(), size, count,
            op.state.after(op.sequences, sequence) + first * size, size);
}

}  // namespace

void selective_scan(const SelectiveScan& op, const Context& context) {
  constexpr int64_t kUnit = kBundle * kLanes, kMostStates = 3 << 10;  // 24 KB with A
  const int64_t per_group = op.channels / op.groups;
  const int64_t threads = useful_threads(
      context, 12.0 * (op.sequences.tokens + op.sequences.count) * op.channels * (op.d_state + 3));
  const Split units = split_evenly(ceil_div(per_group, kUnit), kMostStates / (op.d_state * kUnit),
                                   full_sequences(op.sequences) * op.groups, threads);
  parallel_for(context, threads, op.sequences.count * op.groups * units.parts, [&](int64_t task) {
    const int64_t group = task / units.parts % op.groups, first = group * per_group;
    const Range part = units[task % units.parts].scaled(kUnit, per_group);
    scan_channels(op, task / units.parts / op.groups, group,
                  {first + part.begin, first + part.end});
  });
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
