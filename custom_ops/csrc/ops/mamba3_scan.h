// The Mamba-3 scan, SISO and MIMO. The definition is the reference in mamba3_scan.py.
#pragma once

#include "core/arguments.h"

namespace ssmrt {

struct Mamba3Scan {
  static const Schema& schema();
  static Mamba3Scan bind(Binder& in);
  Bucket bucket() const;

  enum class Decay : int32_t { kHeavyTail, kSoftplus, kNone };

  DType type;
  Sequences sequences;
  int64_t heads, head_dim, groups, d_state, rank;
  int64_t pairs;                          // rotated pairs of the state; may be 0
  Rows x, z;                              // (heads, head_dim); z is optional
  Rows dt, A, trap;                       // (heads)
  Rows angles;                            // (pairs), or (heads, pairs) if angles_per_head
  Rows B, C;                              // (rank, groups, d_state)
  const float *B_bias, *C_bias;           // (heads, rank, d_state)
  const float *D, *dt_bias;               // each optional: (heads)
  const float *mimo_x, *mimo_z, *mimo_o;  // each optional: (heads, rank, head_dim)
  const float* norm_weight;               // optional: (heads, head_dim)
  State angle_state;                      // (heads, pairs)
  State state;                            // (heads, head_dim, d_state)
  State k_state;                          // (rank, heads, d_state)
  State x_state;                          // (heads, head_dim)
  void* y;                                // (tokens, heads, head_dim)
  Decay decay;
  bool angles_per_head, interleaved;
  float A_floor, eps;
};

}  // namespace ssmrt
