// The Mamba-2 scan. The definition is the reference in ssd_scan.py.
#pragma once

#include "core/arguments.h"

namespace ssmrt {

struct SsdScan {
  static const Schema& schema();
  static SsdScan bind(Binder& in);
  Bucket bucket() const;

  DType type;
  Sequences sequences;
  int64_t heads, head_dim, groups, d_state;
  Rows x, z;             // (heads, head_dim); z is optional
  Rows dt;               // (heads)
  Rows B, C;             // (groups, d_state)
  const float* A;        // (heads)
  const float* D;        // optional: (heads), or (heads, head_dim) if D_per_channel
  const float* dt_bias;  // optional: (heads)
  State state;           // (heads, head_dim, d_state)
  void* y;               // (tokens, heads, head_dim)
  bool D_per_channel, dt_softplus, reverse;
  float dt_min, dt_max;
};

}  // namespace ssmrt
