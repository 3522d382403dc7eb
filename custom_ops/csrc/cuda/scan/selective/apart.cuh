// Running a scan's directions side by side, and summing their outputs afterwards.
#pragma once

#include "cuda/arch/math.cuh"
#include "cuda/arch/pdl.cuh"
#include "ops/directional_scan.h"

namespace ssmrt::cuda::selective {

// y = the sum of the directions' outputs, gated. A thread takes kCount channels of a token.
template <class T, int kCount>
__global__ void __launch_bounds__(256)
    sum_directions(const __grid_constant__ DirectionalScan op, const T* outputs) {
  pdl_launch_dependents();
  const int64_t at = (blockIdx.x * int64_t{blockDim.x} + threadIdx.x) * kCount;
  const int64_t token = at / op.width, channel = at - token * op.width;
  pdl_wait();
  if (token >= op.sequences.tokens) return;
  float y[kCount] = {}, other[kCount];
#pragma unroll
  for (int group = 0; group < Directions::kMost; ++group) {
    if (group >= op.groups) continue;
    load_floats(outputs + token * op.channels + group * op.width + channel, other);
#pragma unroll
    for (int e = 0; e < kCount; ++e) y[e] += other[e];
  }
  if (op.z.data) {
    load_floats(op.z.row<T>(token) + channel, other);
#pragma unroll
    for (int e = 0; e < kCount; ++e) y[e] *= silu(other[e]);
  }
  store_floats(static_cast<T*>(op.y) + at, y);
}

inline bool has_several_directions(const DirectionalScan& op) {
  return op.is_summed && op.groups > 1;
}

inline DirectionalScan apart(DirectionalScan op) {
  if (has_several_directions(op)) op.z = {};
  op.is_summed = false;
  return op;
}

// kRun writes each direction to scratch memory.
template <void (*kRun)(const DirectionalScan&, const Context&)>
void run_apart(const DirectionalScan& op, const Context& context) {
  DirectionalScan each = apart(op);
  if (!has_several_directions(op)) return kRun(each, context);
  with_type(op.type, [&](auto type) {
    using T = decltype(type);
    T* outputs = context.scratch<T>(op.sequences.tokens * op.channels);
    each.y = outputs;
    kRun(each, context);
    const bool vectors =
        op.width % 4 == 0 && rows_aligned(4 * sizeof(T), op.type, op.z, Rows{op.y, 0});
    launch_pdl(vectors ? sum_directions<T, 4> : sum_directions<T, 1>,
               ceil_div(op.sequences.tokens * op.width, vectors ? 1024 : 256), 256, 0, context, op,
               outputs);
  });
}

}  // namespace ssmrt::cuda::selective
