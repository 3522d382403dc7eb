// How the recurrent scan divides its work, and the area in which a block keeps a stretch of tokens.
#pragma once

#include <algorithm>

#include "cuda/runtime/launch.cuh"
#include "cuda/scan/recurrence.cuh"

namespace ssmrt::cuda {

template <class Op>
inline constexpr int kRecurrentThreads = kIsMamba3<Op> ? 256 : 128;
inline constexpr int kRecurrentColumns = 128;

struct RecurrentPlan {
  int64_t shortest, longest;  // the lengths that this launch takes
  int slices;                 // blocks across a head
  int stretch;                // tokens in the work area
  int channels, columns;      // its widths: a block's channels and d_state, in whole tiles
  int64_t floats;             // its size
  float* areas;               // in global memory; null if they fit in shared memory
  bool vectors;               // the state can move 16 bytes at a time
};

// The work area. k and v have a token more in front: the one before the stretch.
struct Stretch {
  float *k, *q, *v, *o, *z;
  float4* steps;  // decay - 1, own, delta - own, delta
  float* angles;  // Mamba-3: like k, with the token before in front
  int64_t floats = 0;

  template <class Op>
  SSMRT_INLINE Stretch(const Op& op, const RecurrentPlan& plan, float* area) {
    const auto take = [&](int64_t count) {
      float* taken = area ? area + floats : nullptr;
      floats += round_up(count, 4);
      return taken;
    };
    const int64_t tokens = plan.stretch, rank = rank_of(op);
    k = take((tokens + 1) * rank * plan.columns);
    q = take(tokens * rank * plan.columns);
    v = take((tokens + 1) * rank * plan.channels);
    o = take(tokens * rank * plan.channels);
    z = take(op.z.data ? tokens * plan.channels : 0);
    steps = reinterpret_cast<float4*>(take(4 * tokens));
    if constexpr (kIsMamba3<Op>) angles = take((tokens + 1) * op.pairs);
  }
};

// `room` is the floats that fit in shared memory.
template <class Op>
RecurrentPlan plan_recurrence(const Op& op, int64_t shortest, int64_t longest, int64_t room) {
  constexpr int kTileChannels = kRecurrentThreads<Op> / 4, kMostRows = 32;
  RecurrentPlan plan{shortest, longest};
  plan.channels = kIsMamba3<Op> ? round_up(op.head_dim, kTileChannels) : kTileChannels;
  plan.slices = ceil_div(op.head_dim, plan.channels);
  plan.columns = round_up(op.d_state, kRecurrentColumns);
  plan.vectors = op.d_state % 4 == 0 && aligned(16, op.state.in, op.state.out);
  plan.stretch = std::max<int64_t>(std::min<int64_t>(longest, kMostRows / rank_of(op)), 1);
  while ((plan.floats = Stretch(op, plan, nullptr).floats) > room && plan.stretch > 1) {
    plan.stretch /= 2;
  }
  return plan;
}

}  // namespace ssmrt::cuda
