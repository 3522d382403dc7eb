// CachedAttention in two passes. The first applies the rotary embedding and appends the keys and
// values to the KV cache, and the second attends. The rotated queries are kept in the output
// meanwhile, so nothing else is allocated.
#include <cmath>

#include "cpu/attention/flash.h"
#include "cpu/simd/math.h"
#include "cpu/simd/rotary.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

// The angle is rounded to fp32, as in training, and only then reduced, in double.
void rotary_factors(const CachedAttention& op, int64_t position, float* cosines, float* sines) {
  constexpr double kHalfTurn = 3.141592653589793;
  fill(sines, op.pairs, 0.0f);
  for (int64_t j = 0; j < op.pairs; ++j) {
    const double half_turns = static_cast<float>(position) * op.frequencies[j] / kHalfTurn;
    sines[j] = static_cast<float>(half_turns - 2 * std::rint(half_turns / 2));
  }
  for (int64_t j = 0; j < op.pairs; j += kLanes) {
    Vec sine, cosine;
    sin_cos_half_turns(load(sines + j), sine, cosine);
    store(hn::Mul(cosine, splat(op.rotary_scale)), cosines + j);
    store(hn::Mul(sine, splat(op.rotary_scale)), sines + j);
  }
}

void file_tokens(const CachedAttention& op, Range tokens) {
  const int64_t size = op.heads.head_dim;
  const Input q(op.type, op.q), k(op.type, op.k), v(op.type, op.v);
  const Output queries(op.type, op.y, op.heads.count * size);
  const Output keys(op.type, op.key_pool, size), values(op.type, op.value_pool, size);
  const Pairing pairing{op.pairs, op.pairs, op.interleaved};
  const Tile scratch(3, size);
  float *const head = scratch[0], *const cosines = scratch[1], *const sines = scratch[2];
  const auto rotated = [&](const Input& from, int64_t token, int64_t h) HWY_ATTR {
    from.read(token, h * size, size, head);
    for (int64_t j = 0; j < op.pairs; j += kLanes)
      pairing.rotate(head, j, load(cosines + j), load(sines + j));
    return head;
  };

  int64_t b = 0;
  for (int64_t t = tokens.begin; t < tokens.end; ++t) {
    while (op.sequences.begin(b + 1) <= t) ++b;
    const int64_t position = op.sequences.past_lengths[b] + t - op.sequences.begin(b);
    rotary_factors(op, position, cosines, sines);
    for (int64_t h = 0; h < op.heads.count && op.pairs > 0; ++h) {
      queries.write(t, h * size, size, rotated(q, t, h));
    }
    for (int64_t h = 0; h < op.heads.kv_count; ++h) {
      const int64_t row = paged_row(op.block_table + b * op.table_width, op.page_size,
                                    op.heads.kv_count, h, position);
      keys.write(row, 0, size, rotated(k, t, h));
      values.write(row, 0, size, v.view(t, h * size, size, head));
    }
  }
}

}  // namespace

void cached_attention(const CachedAttention& op, const Context& context) {
  const int64_t tokens = op.sequences.begin(op.sequences.count), size = op.heads.head_dim,
                width = op.heads.count * size;
  if (tokens == 0) return;
  const int64_t threads = useful_threads(context, 24.0 * tokens * width);
  const Split split = split_evenly(tokens, 256, 1, threads);
  parallel_for(context, threads, split.parts, [&](int64_t task) { file_tokens(op, split[task]); });

  AttentionProblem problem{op.type,
                           op.heads,
                           {op.type, op.pairs > 0 ? Rows{op.y, width} : op.q},
                           {op.type, op.key_pool, size},
                           {op.type, op.value_pool, size},
                           {op.type, op.y, width},
                           {},
                           {},
                           true,
                           op.page_size,
                           {}};
  // A chunk that may hold drafts goes token by token, so that each gets the very bits that decoding
  // would give it. A quantised model rounds its activations, which amplifies any difference.
  constexpr int64_t kLongestDraftedChunk = 16;
  for (int64_t round = 0; round < kLongestDraftedChunk; ++round) {
    problem.sequences.clear();
    for (int64_t b = 0; b < op.sequences.count; ++b) {
      const int64_t length = op.sequences.length(b), past = op.sequences.past_lengths[b] + round;
      const bool is_short = length <= kLongestDraftedChunk;
      if (round >= (is_short ? length : 1)) continue;
      const int64_t queries = is_short ? 1 : length;
      problem.sequences.push_back({op.sequences.begin(b) + round, queries, past + queries, past, 0,
                                   op.block_table + b * op.table_width});
    }
    if (problem.sequences.empty()) return;
    attend(problem, context);
  }
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
