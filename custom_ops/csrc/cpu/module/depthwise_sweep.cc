// The depthwise Conv for 3x3 and 5x5 filters. One vector of channels sweeps along a row of
// outputs, with the filter in registers. Each input is loaded once for each row of the filter, and
// added to the few outputs that are under way. The L2 cache's bandwidth bounds 3x3 filters, and FMA
// throughput 5x5 ones.
#include <cmath>

#include "cpu/module/conv.h"
#include "cpu/module/layer_norm.h"
#include "cpu/module/microkernel.h"
#include "cpu/simd/math.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

constexpr int kMostSweptTaps =
    5;  // a 7x7 filter does not fit the registers, and is faster in strips

struct Sweep {
  int64_t rows[kMostSweptTaps];  // the offset in x of each row under the filter
  uint32_t present;              // bit r: row r is no padding
  int64_t first_input, width;    // the column under the first tap, and the number of columns
  int64_t in_pitch, outputs, out_pitch;
  Function function;
};

template <int kTaps, int kStride>
HWY_NOINLINE void sweep_row(const Sweep& sweep, const float* x, const float* weights, Vec bias,
                            float* out) {
  constexpr int kOpen = (kTaps - 1) / kStride + 1;  // outputs under way
  constexpr bool kHeld = kTaps * kTaps + kOpen + 2 <= kRegisters;
  Vec held[kHeld ? kTaps * kTaps : 1], sums[kOpen];
  SSMRT_UNROLL
  for (int i = 0; kHeld && i < kTaps * kTaps; ++i) held[i] = load(weights + i * kLanes);
  SSMRT_UNROLL
  for (int i = 0; i < kOpen; ++i) sums[i] = bias;
  const Sweep s = sweep;
  const float ceiling = s.function == Function::kRelu6 ? 6 : INFINITY;

  int64_t column = s.first_input, at = column * s.in_pitch;
  for (int64_t done = 1 - kOpen; done < s.outputs; ++done) {
    SSMRT_UNROLL
    for (int phase = 0; phase < kStride; ++phase, ++column, at += s.in_pitch) {
      if (HWY_UNLIKELY(static_cast<uint64_t>(column) >= static_cast<uint64_t>(s.width))) continue;
      SSMRT_UNROLL
      for (int r = 0; r < kTaps; ++r) {
        if (HWY_UNLIKELY(!(s.present >> r & 1))) continue;
        const Vec value = load(x + (at + s.rows[r]));
        SSMRT_UNROLL
        for (int tap = phase; tap < kTaps; tap += kStride) {
          const int i = r * kTaps + tap;
          Vec& sum = sums[tap / kStride];
          sum = hn::MulAdd(value, kHeld ? held[i] : load(weights + i * kLanes), sum);
        }
      }
    }
    Vec result = sums[kOpen - 1];
    SSMRT_UNROLL
    for (int i = kOpen - 1; i > 0; --i) sums[i] = sums[i - 1];
    sums[0] = bias;
    if (HWY_UNLIKELY(done < 0)) continue;
    if (s.function == Function::kHardSwish) {
      result = hn::Mul(result, hard_sigmoid(result));
    } else if (s.function != Function::kNone) {
      result = at_most(at_least(result, 0), ceiling);
    }
    store(result, out);
    out += s.out_pitch;
  }
}

template <int kStride>
auto sweep_kernel(int64_t taps) {
  return taps == 3 ? sweep_row<3, kStride> : sweep_row<5, kStride>;
}

// A unit is one of the `parts` of a row of outputs.
void sweep_rows(const ConvProblem& problem, Split parts, Range units) {
  const Conv& op = problem.op;
  const Window &down = op.filter.rows, &across = op.filter.columns;
  const int64_t channels = op.filter.outputs, taps = down.taps * across.taps;
  const auto kernel =
      across.stride == 1 ? sweep_kernel<1>(across.taps) : sweep_kernel<2>(across.taps);
  const bool stores = !(problem.norm && op.only_norm_reads_y);
  const bool is_direct =
      stores && problem.y.is_matrix() && !problem.residual && is_applied_in_registers(op.function);
  Sweep sweep;
  sweep.width = across.input;
  sweep.in_pitch = op.x.strides[2];
  sweep.out_pitch = is_direct ? problem.y.pitch() : padded(channels);
  sweep.function = is_direct ? op.function : Function::kNone;
  float* scratch =
      scratch_of_thread(Scratch::kTask, ceil_div(parts.units, parts.parts) * padded(channels));

  for (int64_t unit = units.begin; unit < units.end; ++unit) {
    const int64_t line = unit / parts.parts, top = line % down.output * down.stride - down.pad;
    const Range columns = parts[unit % parts.parts];
    const Range pixels{line * across.output + columns.begin, line * across.output + columns.end};
    sweep.present = 0;
    for (int64_t r = 0, row = top; r < down.taps; ++r, row += down.dilation) {
      sweep.rows[r] = row * op.x.strides[1];
      sweep.present |= uint32_t{row >= 0 && row < down.input} << r;
    }
    sweep.first_input = columns.begin * across.stride - across.pad;
    sweep.outputs = columns.size();
    const float* x = static_cast<const float*>(op.x.data) + line / down.output * op.x.strides[0];
    float* out = is_direct ? problem.y.at(pixels.begin, 0).floats() : scratch;
    for (int64_t c = 0; c < channels; c += kLanes) {
      const int64_t at = vector_start(c, channels);
      kernel(sweep, x + at, static_cast<const float*>(op.packed) + c * taps,
             op.bias ? load(op.bias + at) : zeros(), out + at);
    }
    if (!is_direct) problem.finish(scratch, sweep.out_pitch, pixels, {0, channels}, stores);
    if (problem.norm)
      normalise_rows(*problem.norm, pixels, stores ? Matrix{} : Matrix{scratch, sweep.out_pitch});
  }
}

}  // namespace

std::optional<Declined> sweep_declines(const ConvProblem& problem, const Context&) {
  const Filter& filter = problem.filter;
  const int64_t taps = filter.columns.taps;
  if (packing_of(filter) != Packing::kDepthwise || filter.rows.taps != taps ||
      (taps != 3 && taps != 5) || filter.columns.stride > 2 || filter.columns.dilation > 1) {
    return Declined::kShape;
  }
  if (filter.outputs < kLanes) return Declined::kTooSmall;
  return std::nullopt;
}

bool convolve_by_sweeps(const ConvProblem& problem, const Context& context) {
  const Filter& filter = problem.filter;
  const Split parts = split_evenly(filter.columns.output, 128, 1, 1);
  const int64_t units = problem.op.batch * filter.rows.output * parts.parts;
  const int64_t threads = useful_threads(
      context, (12.0 + filter.rows.taps * filter.columns.taps) * problem.pixels * filter.outputs);
  const Split split = split_evenly(units, 32, 1, threads);
  parallel_for(context, threads, split.parts,
               [&](int64_t task) { sweep_rows(problem, parts, split[task]); });
  return problem.norm != nullptr;
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
