// The ops that multiply by weights: experts, and quantised matrices.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "call.h"
#include "cases.h"

namespace ssmrt::testing {
namespace {

struct Weights {
  Array stored;
  Values matrix;  // (outputs, inputs), after any leading axis
};

Weights dense(Type type, int64_t experts, int64_t outputs, int64_t inputs) {
  const Array stored =
      drawn(type, {experts, outputs, inputs}, -2 / std::sqrt(inputs), 2 / std::sqrt(inputs));
  return {stored, stored.values()};
}

// With `experts` 0, one matrix and no axis for it.
Weights tiled(int64_t bits, int64_t experts, int64_t outputs, int64_t inputs) {
  const int64_t bands = (outputs + 31) / 32, blocks = (inputs + 31) / 32, tile = 64 + 128 * bits;
  Array stored = drawn(
      kBytes, experts ? Sizes{experts, bands, blocks, tile} : Sizes{bands, blocks, tile}, 0, 256);
  const Array scales =
      drawn(kFp16, {stored.size() / tile, 32}, -0.5 / (1 << bits), 0.5 / (1 << bits));
  for (int64_t t = 0; t < scales.shape[0]; ++t)
    std::memcpy(&stored.bytes[t * tile], &scales.bytes[t * 64], 64);

  Values matrix(std::max<int64_t>(experts, 1) * outputs * inputs);
  for (size_t at = 0; at < matrix.size(); ++at) {
    const int64_t i = at % inputs, o = at / inputs % outputs, group = i % 32 / 4;
    const int64_t t = (at / inputs / outputs * bands + o / 32) * blocks + i / 32;
    const uint8_t byte = stored.bytes[t * tile + 64 + (group % bits * 32 + o % 32) * 4 + i % 4];
    const int integer =
        bits == 8 ? static_cast<int8_t>(byte) : (group < 4 ? byte & 15 : byte >> 4) - 8;
    matrix[at] = integer * scales[t * 32 + o % 32];
  }
  return {stored, matrix};
}

double dot(const double* a, const double* b, int64_t count) {
  return std::inner_product(a, a + count, b, 0.0);
}

}  // namespace

void moe() {
  const Type type = any_type();
  const int64_t bits = pick({0, 0, 4, 8}), T = pick({1, 5, 40, 150}), E = pick({2, 5}),
                top_k = pick({1, 2});
  const int64_t width = bits ? pick({32, 64}) : pick({5, 33, T < 100 ? 530 : 16}),
                hidden = bits ? pick({32, 64}) : pick({3, 35});
  const int64_t inner = hidden * pick({1, 2});
  const Weights in = bits ? tiled(bits, E, inner, width) : dense(type, E, inner, width);
  const Weights out = bits ? tiled(bits, E, width, hidden) : dense(type, E, width, hidden);
  const Array x = drawn(type, {T, width}), logits = drawn(kFp32, {T, E}),
              bias = maybe(drawn(kFp32, {E}));
  const char* activation = any_activation();

  const Values tokens = x.values();
  Values y(x.size());
  for (int64_t t = 0; t < T; ++t) {
    Values scores(E), ranks(E), units(hidden);
    for (int64_t e = 0; e < E; ++e) scores[e] = std::exp(logits[t * E + e]);
    const double total = std::accumulate(scores.begin(), scores.end(), 0.0);
    for (int64_t e = 0; e < E; ++e) ranks[e] = scores[e] / total + bias.value_or(e, 0);
    for (int64_t choice = 0; choice < top_k; ++choice) {
      const int64_t e = std::max_element(ranks.begin(), ranks.end()) - ranks.begin();
      ranks[e] = -INFINITY;
      const auto unit = [&](int64_t u) {
        return dot(&tokens[t * width], &in.matrix[(e * inner + u) * width], width);
      };
      for (int64_t u = 0; u < hidden; ++u)
        units[u] = activated(activation, unit(u)) * (inner > hidden ? unit(hidden + u) : 1);
      for (int64_t c = 0; c < width; ++c)
        y[t * width + c] +=
            scores[e] / total * dot(units.data(), &out.matrix[(e * width + c) * hidden], hidden);
    }
  }
  Call{bits ? "QuantizedMoE" : "MoE",
       {x, logits, in.stored, out.stored, bias},
       {{"top_k", top_k}, {"activation", activation}}}
      .check({{type, x.shape, y}}, {nullptr}, bits ? 2e-2 : 0);
}

// Whole numbers, with 127 in every run, are not changed by a kernel's rounding.
void quantized_linear() {
  const Type type = any_type();
  const int64_t T = pick({1, 6, 133}), inputs = pick({1, 32, 75}), features = pick({1, 32, 75});
  const Weights weight = tiled(pick({4, 8}), 0, features, inputs);
  const Array bias = maybe(drawn(kFp32, {features}));
  Array x(type, {T, inputs});
  for (int64_t i = 0; i < T * inputs; ++i)
    x.set(i, i % inputs % 32 ? std::round(uniform(-127, 127)) : pick({-127, 127}));

  const Values tokens = x.values();
  Values y(T * features);
  for (int64_t i = 0; i < T * features; ++i) {
    y[i] = bias.value_or(i % features, 0) +
           dot(&tokens[i / features * inputs], &weight.matrix[i % features * inputs], inputs);
  }
  Call{"QuantizedLinear", {x, weight.stored, bias}, {{"features", features}}}.check(
      {{type, {T, features}, y}},
      {"byte_matrix_product", "byte_dot_product", "byte_pairs", "amx_emulated"});
}

void quantized_embedding() {
  const int64_t rows = pick({1, 32, 75}), width = pick({1, 32, 75}), T = pick({1, 40});
  const Weights weight = tiled(pick({4, 8}), 0, rows, width);
  const Array ids = drawn(kInt32, {T}, 0, rows);
  Values y(T * width);
  for (int64_t i = 0; i < T * width; ++i)
    y[i] = weight.matrix[static_cast<int64_t>(ids[i / width]) * width + i % width];
  Call{"QuantizedEmbedding", {weight.stored, ids}, {{"rows", rows}, {"width", width}}}.check(
      {{kFp32, {T, width}, y}});
}

}  // namespace ssmrt::testing
