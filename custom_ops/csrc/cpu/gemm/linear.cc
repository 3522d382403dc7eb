// A compiled graph's Linear step. A task computes some features of some tokens a block at a time,
// and applies the epilogue to each block while it is in the cache.
#include "cpu/gemm/bf16_gemm.h"
#include "cpu/gemm/gemm.h"
#include "cpu/gemm/gemv.h"
#include "cpu/gemm/matmul.h"
#include "cpu/simd/epilogue.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

namespace {

void project_features(const Gemm& gemm, Range tokens, Range features) {
  const DType type = gemm.x.type;
  const Input x(type, gemm.x.data, gemm.x.stride);
  const Input other(gemm.other.type, gemm.other.data, gemm.other.stride);
  const Output y(gemm.y.type, gemm.y.data, gemm.y.stride);
  const int64_t count = tokens.size();
  const int64_t most = std::min(features.size(), DenseGemm::kMostOutputs);
  const Tile converted(x.is_fp32() ? 0 : count, gemm.k), scratch(1, most);
  const Tile first(count, most), second(gemm.second.weight ? count : 0, most);

  DenseGemm product(gemm.weight_type(), gemm.k, count, most);
  if (x.is_fp32()) {
    product.take({x.view(tokens.begin, 0, gemm.k, nullptr), x.stride()}, count);
  } else {
    x.read(tokens.begin, count, 0, gemm.k, converted);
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
    project(gemm.projection, block, first);
    if (gemm.second.weight) project(gemm.second, block, second);
    for (int64_t t = 0; t < count && !gemm.epilogue.is_identity(); ++t) {
      const float* with = gemm.second.weight ? second[t]
                          : other ? other.view(tokens.begin + t, begin, block.size(), scratch[0])
                                  : nullptr;
      evaluate(gemm.epilogue, first[t], with, block.size());
    }
    y.write(tokens.begin, count, begin, block.size(), first[0], first.pitch());
  }
}

void project_all(const Gemm& gemm, const Context& context) {
  // Loading a weight from memory costs about as much as multiplying it with eight tokens.
  const int64_t threads = useful_threads(context, (gemm.m + 8.0) * gemm.k * gemm.n);
  constexpr int64_t kUnit = 48;  // features: whole cache lines, and whole blocks of 6 or 8 rows
  const Split panels =
      split_evenly(ceil_div(gemm.m, kPanel), DenseGemm::kMostTokens / kPanel, 1, 1);
  const int64_t units = ceil_div(gemm.n, kUnit);
  // With few tokens, tasks are cheap to start. Small tasks then let a faster core take more of
  // them.
  const int64_t most_units = gemm.m <= kMostGemvTokens ? (1 << 17) / (kUnit * gemm.k) : units;
  const Split features = split_evenly(units, most_units, panels.parts, threads);
  parallel_for(context, threads, panels.parts * features.parts, [&](int64_t task) {
    project_features(gemm, panels[task / features.parts].scaled(kPanel, gemm.m),
                     features[task % features.parts].scaled(kUnit, gemm.n));
  });
}

#if SSMRT_AMX
template <Bf16Product kProduct>
void project_by_blocks(const Gemm& gemm, const Context& context) {
  const DType type = gemm.x.type;
  const Input bias(type, gemm.projection.bias, 0);
  const Input other(gemm.other.type, gemm.other.data, gemm.other.stride);
  const Output y(gemm.y.type, gemm.y.data, gemm.y.stride);
  const auto finish = [&](Range tokens, Range features, float* sums) HWY_ATTR {
    const int64_t first = features.begin, count = features.size();
    HWY_ALIGN float scratch[2][kBlockSide];
    const float* biases = bias ? bias.view(0, first, count, scratch[0]) : nullptr;
    for (int64_t t = tokens.begin; t < tokens.end; ++t) {
      float* row = sums + (t - tokens.begin) * kBlockSide;
      y.prefetch(t, features.end, kBlockSide);
      if (biases) evaluate({Function::kNone, 1, Combine::kAdd}, row, biases, count);
      if (gemm.epilogue.is_identity()) continue;
      evaluate(gemm.epilogue, row, other ? other.view(t, first, count, scratch[1]) : nullptr,
               count);
    }
    y.write(tokens.begin, tokens.size(), first, count, sums, kBlockSide);
  };
  const Bf16Gemm product{kProduct,
                         gemm.k,
                         type,
                         {gemm.x.data, gemm.x.stride},
                         type,
                         gemm.weight_type(),
                         gemm.projection.weight,
                         {}};
  product.run(gemm.m, gemm.n, finish, context);
}

template <Bf16Product kProduct>
std::optional<Declined> blocks_decline(const Gemm& gemm, const Context& context) {
  if (gemm.second.weight) return Declined::kOption;
  if (gemm.m <= kMostGemvTokens || gemm.k == 0) return Declined::kTooSmall;
  return needs_instructions<kProduct>(gemm, context);
}

template <Bf16Product kProduct>
constexpr Candidate<Gemm, Context> gemm_by_blocks() {
  const auto suits = [](const Gemm& gemm, const Context&) {
    return blocks_suit(kProduct, gemm.m, gemm.x.type, gemm.weight_type());
  };
  return {name_of(kProduct), project_by_blocks<kProduct>, blocks_decline<kProduct>, suits};
}
#endif

void project_best(const Gemm& gemm, const Context& context) {
  static constexpr Candidate<Gemm, Context> kCandidates[] = {
      SSMRT_BF16_CANDIDATES(gemm_by_blocks){"general", project_all},
  };
  Untuned heuristic;
  run_best(kCandidates, gemm, context, context.chooser ? *context.chooser : heuristic);
}

}  // namespace

void linear(const Gemm& gemm, const Context& context) {
  if (!gemm.norm.present) return project_best(gemm, context);
  const Buffer normalised(gemm.m * gemm.k);
  run(gemm.norm_into(normalised.data()), context);
  Gemm rest = gemm;
  rest.x = {normalised.data(), gemm.x.type, gemm.k};
  project_best(rest, context);
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
