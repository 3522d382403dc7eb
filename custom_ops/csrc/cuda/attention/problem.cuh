// Dense, packed and paged attention as one problem, so that all three share their kernels.
#pragma once

#include "cuda/arch/fast_divmod.cuh"
#include "cuda/kernels.h"
#include "cuda/runtime/sequence_search.cuh"

namespace ssmrt::cuda::attention {

struct Problem {
  DType type;
  Sequences queries;
  int64_t max_keys;  // of any sequence; without offsets, of every sequence
  Rows q, k, v;      // when paged, k and v are the KV cache, with a row for each head and position
  const int32_t* block_table;  // null unless paged
  int64_t table_width;
  FastDivmod page_size;
  int heads, kv_heads;
  FastDivmod group;  // query heads that share a key/value head
  int head_dim, value_dim;
  int window;
  float scale;
  bool causal, align_end;
  Attention::Broadcast mask, bias;
  void* y;

  void set_heads(const AttentionHeads& given) {
    heads = given.count;
    kv_heads = given.kv_count;
    group = FastDivmod(given.count / given.kv_count);
    head_dim = given.head_dim;
    value_dim = given.value_dim;
    window = given.window;
    scale = given.scale;
  }

  // Whether `count` keys from position `first` on lie one stride apart.
  __device__ __forceinline__ bool evenly_spaced(int first, int count) const {
    return !block_table || page_size.divmod(first) + count <= page_size.value();
  }

  // The KV cache's row for one head at a position of a sequence.
  __device__ __forceinline__ int64_t cache_row(int64_t sequence, int kv_head, int position) const {
    const int within = page_size.divmod(position);
    const int64_t page = __ldg(block_table + sequence * table_width + position);
    return (page * kv_heads + kv_head) * page_size.value() + within;
  }
};

void attend(const Problem& problem, const Context& context);

}  // namespace ssmrt::cuda::attention
