// Scaled dot-product attention. The definition is the reference in attention.py.
#pragma once

#include "core/arguments.h"
#include "ops/attention_heads.h"

namespace ssmrt {

struct Attention {
  static const Schema& schema();
  static Attention bind(Binder& in);
  Bucket bucket() const;

  // A tensor broadcast to (batch, heads, queries, keys). An axis of size 1 has stride 0.
  struct Broadcast {
    const void* data;  // null when absent
    int64_t batch_stride, head_stride, query_stride, key_stride;
  };

  DType type;
  Sequences queries, keys;  // the same count; a sequence may have no keys
  AttentionHeads heads;
  Rows q;          // (heads.count, head_dim)
  Rows k;          // (heads.kv_count, head_dim)
  Rows v;          // (heads.kv_count, value_dim)
  Broadcast mask;  // bytes; zero hides a key
  Broadcast bias;  // activations
  void* y;         // (queries.tokens, heads.count, value_dim)
  bool causal, align_end;
};

}  // namespace ssmrt
