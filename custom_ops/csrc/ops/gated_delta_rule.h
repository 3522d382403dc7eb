// The gated delta rule. The definition is the reference in gated_delta_rule.py.
#pragma once

#include "core/arguments.h"

namespace ssmrt {

struct GatedDeltaRule {
  static const Schema& schema();
  static GatedDeltaRule bind(Binder& in);
  Bucket bucket() const;

  static constexpr float kNormEps = 1e-6f;  // added to the sum of squares of q and of k

  DType type;
  Sequences sequences;
  int64_t heads, value_dim, key_heads, key_dim;
  Rows q, k;             // (key_heads, key_dim)
  Rows v;                // (heads, value_dim)
  Rows g;                // (heads), or (heads, key_dim) if g_per_channel
  Rows beta;             // (heads)
  const float* A;        // optional: (heads)
  const float* dt_bias;  // optional: like one token of g
  State state;           // (heads, value_dim, key_dim)
  void* y;               // (tokens, heads, value_dim)
  bool g_per_channel, normalize, beta_sigmoid;
  float scale, beta_scale;
};

}  // namespace ssmrt
