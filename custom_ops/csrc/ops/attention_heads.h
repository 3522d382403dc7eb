// What Attention and CachedAttention have in common.
#pragma once

#include "core/arguments.h"

namespace ssmrt {

struct AttentionHeads {
  static constexpr int64_t kMaxHeadDim = 256;

  // Reads the sizes from q, k and v, and the attributes `scale` and `window`.
  static AttentionHeads bind(Binder& in);

  int64_t count, kv_count;  // query head h reads key/value head h / (count / kv_count)
  int64_t head_dim, value_dim;
  int64_t window;  // 0: none
  float scale;

  // The start of an attention op's bucket.
  Bucket bucket(DType activations) const;
};

}  // namespace ssmrt
