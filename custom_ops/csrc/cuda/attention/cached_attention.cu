// CachedAttention: one kernel applies the rotary embedding and appends the keys and values to the
// paged KV cache, and then the attention kernels read the cache.
#include "cuda/arch/pdl.cuh"
#include "cuda/attention/problem.cuh"
#include "cuda/runtime/launch.cuh"

namespace ssmrt::cuda {
namespace {

constexpr int kWarps = 8;

// Copies one head, rotating its first `pairs` pairs.
template <class T>
__device__ __forceinline__ void copy_head(const CachedAttention& op, T* __restrict__ to,
                                          const T* __restrict__ from, int pairs, int position) {
  const int lane = threadIdx.x % 32, distance = op.interleaved ? 1 : pairs;
  for (int pair = lane; pair < pairs; pair += 32) {
    const int at = op.interleaved ? 2 * pair : pair;
    const float first = to_float(from[at]), second = to_float(from[at + distance]);
    float sine, cosine;
    sincosf(position * op.frequencies[pair], &sine, &cosine);
    sine *= op.rotary_scale;
    cosine *= op.rotary_scale;
    to[at] = from_float<T>(first * cosine - second * sine);
    to[at + distance] = from_float<T>(first * sine + second * cosine);
  }
#pragma unroll 4
  for (int at = 2 * pairs + lane; at < static_cast<int>(op.heads.head_dim); at += 32) {
    to[at] = from[at];
  }
}

// A warp takes one head of one token. A token's `jobs` are its keys, its values and then, if they
// need rotating, its queries.
template <class T>
__global__ void __launch_bounds__(32 * kWarps)
    kv_cache_append(const CachedAttention op, const attention::Problem problem, T* rotated_q,
                    int jobs, FastDivmod blocks_per_token) {
  pdl_launch_dependents();
  int token = blockIdx.x;
  const int job = blocks_per_token.divmod(token) * kWarps + threadIdx.x / 32;
  const Sequences& sequences = op.sequences;
  if (job >= jobs || (sequences.is_padded && token >= sequences.offsets[sequences.count])) {
    return pdl_wait();
  }
  const int64_t sequence =
      !sequences.is_padded && sequences.tokens == sequences.count * sequences.max_length
          ? token / static_cast<int>(sequences.max_length)
          : last_starting_by(sequences, token, [&](int64_t b) { return sequences.offsets[b]; });
  const int position = sequences.past_lengths[sequence] + (token - sequences.offsets[sequence]);

  const int64_t size = op.heads.head_dim;
  const bool is_query = job >= 2 * problem.kv_heads, is_key = job < problem.kv_heads;
  const int head = job - (is_query ? 2 : is_key ? 0 : 1) * problem.kv_heads;
  const T* from = is_query ? op.q.row<T>(token) : is_key ? op.k.row<T>(token) : op.v.row<T>(token);
  T* to = is_query ? rotated_q + (token * op.heads.count + head) * size
                   : static_cast<T*>(is_key ? op.key_pool : op.value_pool) +
                         problem.cache_row(sequence, head, position) * size;
  pdl_wait();
  copy_head(op, to, from + head * size, is_query || is_key ? op.pairs : 0, position);
}

}  // namespace

void run(const CachedAttention& op, const Context& context) {
  if (op.sequences.tokens == 0) return;  // the KV cache is an output too
  attention::Problem problem{};
  problem.type = op.type;
  problem.queries = op.sequences;
  problem.max_keys = op.max_context;
  problem.set_heads(op.heads);
  problem.q = op.q;
  problem.k = {op.key_pool, op.heads.head_dim};
  problem.v = {op.value_pool, op.heads.head_dim};
  problem.block_table = op.block_table;
  problem.table_width = op.table_width;
  problem.page_size = FastDivmod(std::min<int64_t>(op.page_size, INT32_MAX));
  problem.causal = problem.align_end = true;
  problem.y = op.y;

  with_type(op.type, [&](auto type) {
    using T = decltype(type);
    const int64_t row = op.heads.count * op.heads.head_dim, tokens = op.sequences.tokens;
    T* rotated_q = op.pairs ? context.scratch<T>(tokens * row) : nullptr;
    if (rotated_q) problem.q = {rotated_q, row};
    const int jobs = 2 * op.heads.kv_count + (rotated_q ? op.heads.count : 0);
    const FastDivmod blocks_per_token(ceil_div(jobs, kWarps));
    launch_pdl(kv_cache_append<T>, tokens * blocks_per_token.value(), 32 * kWarps, 0, context, op,
               problem, rotated_q, jobs, blocks_per_token);
  });
  attention::attend(problem, context);
}

}  // namespace ssmrt::cuda
