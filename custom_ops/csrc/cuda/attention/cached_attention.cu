// CachedAttention: one kernel applies the rotary embedding and appends the keys and values to the
// paged KV cache, and then the attention kernels read the cache.
#include "cuda/arch/pdl.cuh"
#include "cuda/attention/problem.cuh"
#include "cuda/runtime/launch.cuh"

namespace ssmrt::cuda {
namespace {

constexpr int kWarps = 4, kJobs = 4;

// One head of one token, which is copied with its first `pairs` pairs rotated.
template <class T>
struct Job {
  const T* from;
  T* to;
  int pairs;
};

// The jobs share their sines and cosines, and their loads are in flight together.
template <class T>
__device__ __forceinline__ void copy_heads(const CachedAttention& op, const Job<T> (&jobs)[kJobs],
                                           int position) {
  const int pairs = op.pairs, size = op.heads.head_dim;
  for (int pair = threadIdx.x % 32; 2 * pair < size; pair += 32) {
    const bool is_apart = pair < pairs && !op.interleaved;
    const int at = is_apart ? pair : 2 * pair;
    const int partner = is_apart ? pair + pairs : min(at + 1, size - 1);
    T firsts[kJobs], seconds[kJobs];
#pragma unroll
    for (int i = 0; i < kJobs; ++i)
      firsts[i] = jobs[i].from[at], seconds[i] = jobs[i].from[partner];
    float sine = 0, cosine = 0;
    if (pair < pairs) sincosf(position * op.frequencies[pair], &sine, &cosine);
    sine *= op.rotary_scale;
    cosine *= op.rotary_scale;
#pragma unroll
    for (int i = 0; i < kJobs; ++i) {
      const float first = to_float(firsts[i]), second = to_float(seconds[i]);
      const bool rotates = pair < jobs[i].pairs;
      jobs[i].to[at] = rotates ? from_float<T>(first * cosine - second * sine) : firsts[i];
      jobs[i].to[partner] = rotates ? from_float<T>(first * sine + second * cosine) : seconds[i];
    }
  }
}

// A token's `count` jobs are its keys, its values and then, if they need rotating, its queries. A
// warp takes kJobs of them, and the last warp of a token may repeat its last.
template <class T>
__global__ void __launch_bounds__(32 * kWarps)
    kv_cache_append(const CachedAttention op, const attention::Problem problem, T* rotated_q,
                    int count, FastDivmod blocks_per_token) {
  pdl_launch_dependents();
  int token = blockIdx.x;
  const int first = (blocks_per_token.divmod(token) * blockDim.x + threadIdx.x) / 32 * kJobs;
  const Sequences& sequences = op.sequences;
  if (first >= count || (sequences.is_padded && token >= sequences.offsets[sequences.count])) {
    return pdl_wait();
  }
  const int64_t sequence =
      !sequences.is_padded && sequences.tokens == sequences.count * sequences.max_length
          ? token / static_cast<int>(sequences.max_length)
          : last_starting_by(sequences, token, [&](int64_t b) { return sequences.offsets[b]; });
  const int position = sequences.past_lengths[sequence] + (token - sequences.offsets[sequence]);

  const int64_t size = op.heads.head_dim, cache_row = problem.cache_row(sequence, 0, position);
  Job<T> jobs[kJobs];
#pragma unroll
  for (int i = 0; i < kJobs; ++i) {
    const int job = min(first + i, count - 1);
    const bool is_query = job >= 2 * problem.kv_heads, is_key = job < problem.kv_heads;
    const int head = job - (is_query ? 2 : is_key ? 0 : 1) * problem.kv_heads;
    const T* row = is_query ? op.q.row<T>(token) : is_key ? op.k.row<T>(token) : op.v.row<T>(token);
    T* to = is_query ? rotated_q + (token * op.heads.count + head) * size
                     : static_cast<T*>(is_key ? op.key_pool : op.value_pool) +
                           (cache_row + head * op.page_size) * size;
    jobs[i] = {row + head * size, to, is_query || is_key ? static_cast<int>(op.pairs) : 0};
  }
  pdl_wait();
  copy_heads(op, jobs, position);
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
    const int warps = std::min<int64_t>(ceil_div(jobs, kJobs), kWarps);
    const FastDivmod blocks_per_token(ceil_div(jobs, warps * kJobs));
    launch_pdl(kv_cache_append<T>, tokens * blocks_per_token.value(), 32 * warps, 0, context, op,
               problem, rotated_q, jobs, blocks_per_token);
  });
  attention::attend(problem, context);
}

}  // namespace ssmrt::cuda
