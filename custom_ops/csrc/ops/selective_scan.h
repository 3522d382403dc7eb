// The Mamba-1 scan. The definition is the reference in selective_scan.py.
#pragma once

#include "core/arguments.h"

namespace ssmrt {

struct SelectiveScan {
  static const Schema& schema();
  static SelectiveScan bind(Binder& in);
  Bucket bucket() const;

  DType type;
  Sequences sequences;
  int64_t channels, groups, d_state;
  Rows x, dt, z;         // (channels); z is optional
  Rows B, C;             // (groups, d_state)
  const float* A;        // (channels, d_state)
  const float* D;        // optional: (channels)
  const float* dt_bias;  // optional: (channels)
  State state;           // (channels, d_state)
  void* y;               // (tokens, channels)
  bool dt_softplus, reverse;
};

}  // namespace ssmrt
