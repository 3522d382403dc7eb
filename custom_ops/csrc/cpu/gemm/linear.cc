// A task takes a run of tokens through some of the features, a block at a time, and finishes each
// block while it is in the cache.
#include "cpu/gemm/gemm.h"
#include "cpu/gemm/matmul.h"
#include "cpu/simd/epilogue.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

namespace {

void project_features(const Linear& layer, Range tokens, Range features) {
  const DType type = layer.x.type;
  const Input x(type, layer.x.data, layer.x.stride);
  const Input other(layer.other.type, layer.other.data, layer.other.stride);
  const Output y(layer.y.type, layer.y.data, layer.y.stride);
  const int64_t count = tokens.size();
  const int64_t most = std::min(features.size(), DenseProduct::kMostOutputs);
  const Tile converted(x.is_fp32() ? 0 : count, layer.inputs), scratch(1, most);
  const Tile first(count, most), second(layer.second.weight ? count : 0, most);

  DenseProduct product(type, layer.inputs, count, most);
  if (x.is_fp32()) {
    product.take({x.view(tokens.begin, 0, layer.inputs, nullptr), x.stride()}, count);
  } else {
    x.read(tokens.begin, count, 0, layer.inputs, converted);
    product.take({converted[0], converted.pitch()}, count);
  }
  const auto project = [&](const Projection& projection, Range block, const Tile& sums) HWY_ATTR {
    product.project(projection.weight, block, sums);
    if (!projection.bias) return;
    const float* bias =
        Input(type, projection.bias, 0).view(0, block.begin, block.size(), scratch[0]);
    for (int64_t t = 0; t < count; ++t) {
      evaluate({Function::kNone, 1, Combine::kAdd}, sums[t], bias, block.size());
    }
  };

  for (int64_t begin = features.begin; begin < features.end; begin += most) {
    const Range block{begin, std::min(features.end, begin + most)};
    project(layer.projection, block, first);
    if (layer.second.weight) project(layer.second, block, second);
    for (int64_t t = 0; t < count && !layer.epilogue.is_identity(); ++t) {
      const float* with = layer.second.weight ? second[t]
                          : other ? other.view(tokens.begin + t, begin, block.size(), scratch[0])
                                  : nullptr;
      evaluate(layer.epilogue, first[t], with, block.size());
    }
    y.write(tokens.begin, count, begin, block.size(), first[0], first.pitch());
  }
}

void project_all(const Linear& layer, const Context& context) {
  // Reading a weight costs about as much as eight tokens' use of it.
  const int64_t threads =
      useful_threads(context, (layer.rows + 8.0) * layer.inputs * layer.features);
  constexpr int64_t kUnit = 48;  // features: whole cache lines, and whole blocks of 6 or 8 rows
  const Split panels =
      split_evenly(ceil_div(layer.rows, kPanel), DenseProduct::kMostTokens / kPanel, 1, 1);
  const int64_t units = ceil_div(layer.features, kUnit);
  // Few tokens cost nothing to take again, and with small tasks a faster core does more of them.
  const int64_t most_units = layer.rows <= 4 ? (1 << 17) / (kUnit * layer.inputs) : units;
  const Split features = split_evenly(units, most_units, panels.parts, threads);
  parallel_for(context, threads, panels.parts * features.parts, [&](int64_t task) {
    project_features(layer, panels[task / features.parts].scaled(kPanel, layer.rows),
                     features[task % features.parts].scaled(kUnit, layer.features));
  });
}

}  // namespace

void linear(const Linear& layer, const Context& context) {
  if (!layer.norm.present) return project_all(layer, context);
  const Buffer normalised(layer.rows * layer.inputs);
  run(layer.norm_into(normalised.data()), context);
  Linear rest = layer;
  rest.x = {normalised.data(), layer.x.type, layer.inputs};
  project_all(rest, context);
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
