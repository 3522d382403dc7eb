#include "ops/attention_heads.h"

#include <cmath>

#include "core/binder.h"

namespace ssmrt {

AttentionHeads AttentionHeads::bind(Binder& in) {
  const Shape q = in.last_sizes("q", 2), v = in.last_sizes("v", 2);
  in.require(q[0] % v[0] == 0, v[0], " key/value heads do not divide ", q[0], " query heads");
  in.require(q[1] <= kMaxHeadDim && v[1] <= kMaxHeadDim, "a head may have at most ", kMaxHeadDim,
             " elements, but has ", std::max(q[1], v[1]));
  // The schemas' default of NaN stands for a scale that was not given.
  const float given = in.attribute<float>("scale");
  const float scale = std::isnan(given) ? 1 / std::sqrt(static_cast<float>(q[1])) : given;
  return {q[0], v[0], q[1], v[1], in.integer("window", 0, INT32_MAX), scale};
}

Bucket AttentionHeads::bucket(DType activations) const {
  return Bucket(activations)
      .exact("heads", count)
      .exact("kv_heads", kv_count)
      .exact("head_dim", head_dim)
      .exact("value_dim", value_dim)
      .exact("window", window);
}

}  // namespace ssmrt
