#include <algorithm>
#include <cmath>

#include "call.h"
#include "cases.h"

namespace ssmrt::testing {
namespace {

// One query. `key(j)` and `value(j)` point to rows, and `addend(j)` is -inf for a hidden key.
template <class Key, class Value, class Addend>
void attend(const double* q, int64_t size, int64_t value_size, int64_t keys, Key key, Value value,
            Addend addend, double* y) {
  double total = 0;
  for (int64_t j = 0; j < keys; ++j) {
    double score = addend(j);
    if (score == -INFINITY) continue;
    const double *k = key(j), *v = value(j), scale = 1 / std::sqrt(size);
    for (int64_t d = 0; d < size; ++d) score += scale * q[d] * k[d];
    const double weight = std::exp(score);
    total += weight;
    for (int64_t d = 0; d < value_size; ++d) y[d] += weight * v[d];
  }
  for (int64_t d = 0; total > 0 && d < value_size; ++d) y[d] /= total;
}

}  // namespace

void attention() {
  const Type type = any_type();
  const int64_t S = pick({1, 2}), G = pick({1, 2}), H = G * pick({1, 3}), D = pick({1, 16, 21}),
                V = pick({D, 5});
  const int64_t Q = pick({1, 2, 17, 70}), K = pick({0, 1, Q, 67, 300}), window = pick({0, 0, 40});
  const Array q = drawn(type, {S, Q, H, D}, -3, 3), k = drawn(type, {S, K, G, D}),
              v = drawn(type, {S, K, G, V});
  const auto broadcast = [&] {
    return Sizes{pick({1, S}), pick({1, H}), pick({1, Q}), pick({1, K, K})};
  };
  const Array mask = maybe(drawn(kBool, broadcast(), 0.7, 2)),
              bias = maybe(drawn(type, broadcast()));
  const bool causal = coin(), align_end = coin();

  const Values queries = q.values(), keys = k.values(), values = v.values();
  Values y(S * Q * H * V);
  for (int64_t i = 0; i < S * Q * H; ++i) {
    const int64_t s = i / H / Q, t = i / H % Q, h = i % H, position = t + (align_end ? K - Q : 0);
    const auto at = [&](const Sizes& n, int64_t j) {
      return ((s % n[0] * n[1] + h % n[1]) * n[2] + t % n[2]) * n[3] + j % n[3];
    };
    const auto row = [&](int64_t j) { return (s * K + j) * G + h / (H / G); };
    const auto addend = [&](int64_t j) -> double {
      if ((causal && j > position) || (window && position - j >= window)) return -INFINITY;
      if (mask && !mask[at(mask.shape, j)]) return -INFINITY;
      return bias ? bias[at(bias.shape, j)] : 0;
    };
    attend(
        &queries[i * D], D, V, K, [&](int64_t j) { return &keys[row(j) * D]; },
        [&](int64_t j) { return &values[row(j) * V]; }, addend, &y[i * V]);
  }
  Call{"Attention",
       {q, k, v, mask, bias},
       {{"causal", causal}, {"align_end", align_end}, {"window", window}}}
      .check({{type, {S, Q, H, V}, y}});
}

void cached_attention() {
  const Type type = any_type();
  Batch batch = Batch::draw();
  const bool long_decode = pick({0, 0, 1});  // one key/value head, so that threads share the keys
  if (long_decode) batch = {1, 1, 1, {0, 1}, {0}, {1300}};
  const int64_t G = long_decode ? 1 : pick({1, 2}), H = G * pick({1, 3}),
                D = long_decode ? 32 : pick({6, 16, 38});
  const int64_t T = batch.tokens, page = pick({1, 5, 64}), J = pick({0, D / 4, D / 2}),
                window = pick({0, 0, 40});
  const int64_t width =
                    (*std::max_element(batch.past_lengths.begin(), batch.past_lengths.end()) + 66) /
                        page +
                    1,
                pages = batch.count * width;
  const Array q = drawn(type, {T, H, D}, -3, 3), k = drawn(type, {T, G, D}),
              v = drawn(type, k.shape);
  const Array key_pool = drawn(type, {pages, G, page, D}), value_pool = drawn(type, key_pool.shape);
  const Array frequencies = J ? drawn(kFp32, {J}, 0, 1) : Array();
  Array table(kInt32, {batch.count, width});
  for (int64_t i = 0; i < pages; ++i) table.set(i, pages - 1 - i);
  const bool interleaved = coin();

  Values y(q.size()), queries = q.values(), keys = key_pool.values(), values = value_pool.values();
  for (int64_t b = 0; b < batch.count; ++b) {
    const auto row = [&](int64_t g, int64_t j) {
      return ((static_cast<int64_t>(table[b * width + j / page]) * G + g) * page + j % page) * D;
    };
    for (int64_t t = batch.offsets[b], position = batch.past_lengths[b]; t < batch.offsets[b + 1];
         ++t, ++position) {
      const auto rotate = [&](double* u) {
        for (int64_t j = 0; j < J; ++j) {
          turn(u[interleaved ? 2 * j : j], u[interleaved ? 2 * j + 1 : j + J],
               static_cast<float>(position * frequencies[j]), 0.75);
        }
      };
      for (int64_t g = 0; g < G; ++g) {
        for (int64_t d = 0; d < D; ++d) {
          keys[row(g, position) + d] = k[(t * G + g) * D + d];
          values[row(g, position) + d] = v[(t * G + g) * D + d];
        }
        rotate(&keys[row(g, position)]);
      }
      for (int64_t h = 0; h < H; ++h) {
        const int64_t g = h / (H / G), at = (t * H + h) * D;
        rotate(&queries[at]);
        attend(
            &queries[at], D, D, position + 1, [&](int64_t j) { return &keys[row(g, j)]; },
            [&](int64_t j) { return &values[row(g, j)]; },
            [&](int64_t j) { return window && position - j >= window ? -INFINITY : 0; }, &y[at]);
      }
    }
  }
  Call{"CachedAttention",
       {q, k, v, key_pool, value_pool, indices(batch.offsets), indices(batch.past_lengths), table,
        frequencies},
       {{"window", window}, {"interleaved", interleaved}, {"rotary_scale", 0.75f}}}
      .check(
          {{type, q.shape, y}, {type, key_pool.shape, keys, 3}, {type, key_pool.shape, values, 4}});
}

}  // namespace ssmrt::testing
