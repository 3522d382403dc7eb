// How the recurrent scan divides its work, and the work area that holds a chunk of tokens.
#pragma once

#include <algorithm>

#include "cuda/runtime/launch.cuh"
#include "cuda/scan/recurrence.cuh"

namespace ssmrt::cuda {

// The norm spans a head's channels, and k_state is shared by them, so one block owns them all.
template <class Op>
inline constexpr bool kBlockOwnsHead = Recurrence<Op>::kHeadNorm || Recurrence<Op>::kTrapezoid;
template <class Op>
inline constexpr int kRecurrentThreads = kBlockOwnsHead<Op> ? 256 : 128;
inline constexpr int kRecurrentColumns = 128;

struct RecurrentPlan {
  int64_t shortest, longest;  // the lengths that this launch takes
  int slices;                 // blocks across a head
  int chunk;                  // tokens in the work area
  int channels, columns;      // its widths: a block's channels and d_state, in whole tiles
  int64_t floats;             // its size
  float* areas;               // in global memory; null if a work area fits in shared memory
  bool vectors;               // the state can move 16 bytes at a time
};

// k, v and the angles start with one more token, the one before the chunk.
struct WorkArea {
  float *k, *q, *v, *o, *z;
  float4* steps;  // decay - 1, gamma, delta - gamma, delta
  float* angles;
  float* state;  // an fp32 copy of the block's channels, if the pool holds another type
  int64_t floats = 0;

  template <class Op>
  SSMRT_INLINE WorkArea(const Op& op, const RecurrentPlan& plan, float* area) {
    const auto take = [&](int64_t count) {
      float* taken = area ? area + floats : nullptr;
      floats += round_up(count, 4);
      return taken;
    };
    const int64_t tokens = plan.chunk, rank = Recurrence<Op>::rank(op);
    k = take((tokens + 1) * rank * plan.columns);
    q = take(tokens * rank * plan.columns);
    v = take((tokens + 1) * rank * plan.channels);
    o = take(tokens * rank * plan.channels);
    z = take(op.z.data ? tokens * plan.channels : 0);
    steps = reinterpret_cast<float4*>(take(4 * tokens));
    if constexpr (Recurrence<Op>::kRotary) angles = take((tokens + 1) * op.pairs);
    state = take(op.state.type == DType::kFloat32 ? 0 : plan.channels * op.d_state);
  }
};

// `room` is the floats that fit in shared memory.
template <class Op>
RecurrentPlan plan_recurrence(const Op& op, int64_t shortest, int64_t longest, int64_t room) {
  constexpr int kTileChannels = kRecurrentThreads<Op> / 4, kMostRows = 32;
  RecurrentPlan plan{shortest, longest};
  plan.channels = kBlockOwnsHead<Op> ? round_up(op.head_dim, kTileChannels) : kTileChannels;
  plan.slices = ceil_div(op.head_dim, plan.channels);
  plan.columns = round_up(op.d_state, kRecurrentColumns);
  plan.vectors = op.d_state % 4 == 0 && aligned(16, op.state.in, op.state.out);
  plan.chunk =
      std::max<int64_t>(std::min<int64_t>(longest, kMostRows / Recurrence<Op>::rank(op)), 1);
  while ((plan.floats = WorkArea(op, plan, nullptr).floats) > room && plan.chunk > 1) {
    plan.chunk /= 2;
  }
  return plan;
}

}  // namespace ssmrt::cuda
