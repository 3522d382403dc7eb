// Any depthwise Conv, with SIMD lanes along the channels. A task owns some strips of outputs (see
// cpu/conv/stencil.h). It computes all channels of a strip into the L1 cache, where the function,
// the residual and the layer norm are applied. The weights are packed as (vectors, taps, lanes).
#include "cpu/conv/stencil.h"
#include "cpu/module/conv.h"
#include "cpu/module/layer_norm.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

void convolve_strips(const ConvProblem& problem, const Stencil& stencil, Range strips,
                     Range channels, const LayerNorm* norm) {
  const Conv& op = problem.op;
  const Window &down = op.filter.rows, &across = op.filter.columns;
  const int64_t taps = down.taps * across.taps, pitch = padded(channels.size());
  const int64_t outputs = op.filter.outputs;
  const Buffer sums(kStrip * pitch);
  HWY_ALIGN float few_biases[kLanes];
  const float* bias = op.bias;
  if (bias && outputs < kLanes) {
    store(load(bias, outputs), few_biases);
    bias = few_biases;
  }
  std::vector<StencilLine> lines(down.taps);

  for (int64_t unit = strips.begin; unit < strips.end; ++unit) {
    const int64_t line = unit / stencil.strips(), strip = unit % stencil.strips();
    const int64_t image = line / down.output, row = line % down.output;
    int64_t line_count = 0;
    for (int64_t tap = 0; tap < down.taps; ++tap) {
      const int64_t source = row * down.stride - down.pad + tap * down.dilation;
      if (source < 0 || source >= down.input) continue;
      lines[line_count++] = {image * op.x.strides[0] + source * op.x.strides[1],
                             tap * across.taps * kLanes};
    }
    for (int64_t c = channels.begin; c < channels.end; c += kLanes) {
      const int64_t at = vector_start(c, outputs);
      stencil.apply_vectors(strip,
                            {static_cast<const float*>(op.x.data) + at,
                             static_cast<const float*>(op.packed) + c * taps, lines.data(),
                             line_count, &sums[at - channels.begin], pitch},
                            bias ? bias + at : nullptr);
    }
    const int64_t first = line * across.output + strip * kStrip;
    const Range pixels{first, first + stencil.strip_size(strip)};
    const bool stores = !(norm && op.only_norm_reads_y);
    problem.finish(sums.data(), pitch, pixels, channels, stores);
    if (norm) normalise_rows(*norm, pixels, stores ? Matrix{} : Matrix{sums.data(), pitch});
  }
}

}  // namespace

std::vector<char> pack_depthwise(const Filter& filter) {
  const int64_t taps = filter.rows.taps * filter.columns.taps;
  std::vector<char> bytes(padded(filter.outputs) * taps * sizeof(float));
  float* packed = reinterpret_cast<float*>(bytes.data());
  for (int64_t c = 0; c < filter.outputs; c += kLanes) {
    const float* weights = filter.weight + vector_start(c, filter.outputs) * taps;
    for (int64_t lane = 0; lane < std::min(kLanes, filter.outputs); ++lane) {
      for (int64_t t = 0; t < taps; ++t)
        packed[c * taps + t * kLanes + lane] = weights[lane * taps + t];
    }
  }
  return bytes;
}

bool convolve_by_strips(const ConvProblem& problem, const Context& context) {
  const Conv& op = problem.op;
  const Window &down = op.filter.rows, &across = op.filter.columns;
  const int64_t taps = down.taps * across.taps, channels = op.filter.outputs;
  const Stencil stencil(
      {across.input, across.output, across.taps, across.stride, across.dilation, across.pad}, 0,
      across.output, 0, op.x.strides[2], kLanes);
  // A block of channels has its weights and a strip's inputs in the L2 cache.
  const int64_t window = down.taps * (kStrip * across.stride + across.taps) + taps;
  const Split vectors =
      split_evenly(std::max<int64_t>(channels / kLanes, 1), (1 << 18) / (window * kLanes), 1, 1);
  const int64_t threads =
      useful_threads(context, (12.0 + taps) * problem.pixels * padded(channels));
  const int64_t units = op.batch * down.output * stencil.strips();
  const Split strips = split_evenly(units, units, vectors.parts, threads);
  const LayerNorm* norm = vectors.parts == 1 ? problem.norm : nullptr;
  parallel_for(context, threads, vectors.parts * strips.parts, [&](int64_t task) {
    const int64_t block = task % vectors.parts;
    Range own = vectors[block].scaled(kLanes, channels);
    if (block == vectors.parts - 1) own.end = channels;
    convolve_strips(problem, stencil, strips[task / vectors.parts], own, norm);
  });
  return norm != nullptr;
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
