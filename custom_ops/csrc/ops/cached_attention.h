// Causal attention over a paged KV cache. The definition is the reference in cached_attention.py.
#pragma once

#include "core/arguments.h"
#include "ops/attention_heads.h"

namespace ssmrt {

struct CachedAttention {
  static const Schema& schema();
  static CachedAttention bind(Binder& in);
  Bucket bucket() const;

  DType type;
  Sequences sequences;   // always with offsets and past_lengths
  AttentionHeads heads;  // value_dim is head_dim
  int64_t page_size;
  int64_t table_width;          // entries in a row of block_table
  int64_t max_context;          // no sequence has more past and new tokens
  int64_t pairs;                // rotated pairs of each head; 0 without a rotary embedding
  Rows q;                       // (heads.count, head_dim)
  Rows k, v;                    // (heads.kv_count, head_dim)
  void *key_pool, *value_pool;  // (pages, heads.kv_count, page_size, head_dim), updated in place
  const int32_t* block_table;   // (sequences.count, table_width); only the entries in use are valid
  const float* frequencies;     // (pairs)
  void* y;                      // (tokens, heads.count, head_dim)
  bool interleaved;
  float rotary_scale;
};

}  // namespace ssmrt
