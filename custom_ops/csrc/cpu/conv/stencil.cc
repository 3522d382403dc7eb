#include "cpu/conv/stencil.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

constexpr int kLongestRun = 7;

template <bool kShared>
HWY_INLINE Vec load_weight(const float* from) {
  return kShared ? splat(*from) : load(from);
}

template <int kOutputs, int kTaps, bool kShared>
HWY_INLINE void add_run(const Stencil::Run run, const StencilOperands& operands, int64_t input_step,
                        int64_t weight_step, Vec (&sums)[kOutputs]) {
  if constexpr (kTaps > 1) {
    if (run.taps < kTaps) {
      return add_run<kOutputs, kTaps - 1, kShared>(run, operands, input_step, weight_step, sums);
    }
  }
  const float* const input = operands.input;
  for (int64_t l = 0; l < operands.line_count; ++l) {
    const float* weights = operands.weights + operands.lines[l].weight + run.weight;
    Vec taps[kTaps];
    SSMRT_UNROLL
    for (int t = 0; t < kTaps; ++t) taps[t] = load_weight<kShared>(weights + t * weight_step);

    int64_t at = operands.lines[l].input + run.input;
    uint32_t present = run.present;
    SSMRT_UNROLL
    for (int i = 0; i < kOutputs + kTaps - 1; ++i, at += input_step) {
      // Keeps the compiler from hoisting an offset and a flag for every input into spilled
      // registers.
      asm("" : "+r"(at), "+r"(present));
      if (HWY_UNLIKELY(!(present & (1u << i)))) continue;
      const Vec value = load(input + at);
      SSMRT_UNROLL
      for (int t = 0; t < kTaps; ++t) {
        if (i >= t && i - t < kOutputs) sums[i - t] = hn::MulAdd(taps[t], value, sums[i - t]);
      }
    }
  }
}

template <int kOutputs, bool kShared>
HWY_NOINLINE void convolve_strip(const Stencil::Run* runs, int64_t run_count, int64_t outputs,
                                 const StencilOperands& operands, int64_t input_step,
                                 int64_t weight_step, const float* bias) {
  Vec sums[kOutputs];
  SSMRT_UNROLL
  for (int o = 0; o < kOutputs; ++o) sums[o] = bias ? load_weight<kShared>(bias) : zeros();
  for (int64_t r = 0; r < run_count; ++r) {
    add_run<kOutputs, kLongestRun, kShared>(runs[r], operands, input_step, weight_step, sums);
  }
  float* const out = operands.out;
  const int64_t pitch = operands.out_pitch;
  SSMRT_UNROLL
  for (int o = 0; o < kOutputs; ++o) {
    if (HWY_LIKELY(o < outputs)) store(sums[o], out + o * pitch);
  }
}

}  // namespace

Stencil::Stencil(const DepthwiseConv::Axis& axis, int64_t first_output, int64_t outputs,
                 int64_t origin, int64_t input_pitch, int64_t weight_pitch)
    : outputs_(outputs), input_step_(axis.stride * input_pitch) {
  // Taps this far apart share inputs. If none do, each is a run of its own.
  const int64_t spacing =
      axis.stride % axis.dilation == 0 ? axis.stride / axis.dilation : axis.taps;
  weight_step_ = spacing * weight_pitch;
  for (int64_t strip = 0; strip < strips(); ++strip) {
    const int64_t start = (first_output + strip * kStrip) * axis.stride - axis.pad;
    for (int64_t phase = 0; phase < std::min(spacing, axis.taps); ++phase) {
      const int64_t taps = ceil_div(axis.taps - phase, spacing),
                    parts = ceil_div(taps, kLongestRun);
      for (int64_t part = 0; part < parts; ++part) {
        const int64_t skipped = part * taps / parts, count = (part + 1) * taps / parts - skipped;
        const int64_t tap = phase + skipped * spacing, position = start + tap * axis.dilation;
        uint32_t present = 0;
        for (int64_t i = 0; i < strip_size(strip) + count - 1; ++i) {
          const int64_t at = position + i * axis.stride;
          present |= uint32_t{at >= 0 && at < axis.input} << i;
        }
        runs_.push_back({(position - origin) * input_pitch, tap * weight_pitch,
                         static_cast<int32_t>(count), present});
      }
    }
  }
  runs_per_strip_ = static_cast<int64_t>(runs_.size()) / strips();
}

template <bool kShared>
void Stencil::apply(int64_t strip, const StencilOperands& operands, const float* bias) const {
  convolve_strip<kStrip, kShared>(&runs_[strip * runs_per_strip_], runs_per_strip_,
                                  strip_size(strip), operands, input_step_, weight_step_, bias);
}

void Stencil::apply_vectors(int64_t strip, const StencilOperands& operands,
                            const float* bias) const {
  apply<false>(strip, operands, bias);
}

void Stencil::apply_shared(int64_t strip, const StencilOperands& operands,
                           const float* bias) const {
  apply<true>(strip, operands, bias);
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
