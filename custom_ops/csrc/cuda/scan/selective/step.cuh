// The selective scan's decode step. A warp owns 512 consecutive elements of a sequence's state, in
// four loads of whole lines. It has a lane for each of those channels' inputs and outputs, and
// shuffles them to and from the lanes that hold the state. Memory bandwidth bounds the kernel.
#pragma once

#include "cuda/arch/fast_divmod.cuh"
#include "cuda/arch/pdl.cuh"
#include "cuda/scan/prefill_or_decode.h"
#include "cuda/scan/selective/arithmetic.cuh"
#include "ops/directional_scan.h"

namespace ssmrt::cuda::selective {

inline constexpr int kStepWarps = 4, kStepLoads = 4;

// Takes the sequences of fewer than kShortestPrefill tokens. 2^lane_bits lanes share a channel.
template <class T>
__global__ void __launch_bounds__(32 * kStepWarps)
    selective_step(const __grid_constant__ DirectionalScan op, int lane_bits, FastDivmod width) {
  static_assert(kShortestPrefill == 2);
  pdl_launch_dependents();
  const int lane = threadIdx.x % 32, in_load = 32 >> lane_bits, d_state = op.d_state;
  const int first = (blockIdx.y * kStepWarps + threadIdx.x / 32) * kStepLoads * in_load;
  const int count = min(kStepLoads * in_load, static_cast<int>(op.channels) - first);
  const int sequence = blockIdx.x, length = op.sequences.length(sequence);
  if (count <= 0 || length >= kShortestPrefill) return pdl_wait();

  const int n = 4 * (lane & ((1 << lane_bits) - 1)), own = first + min(lane, count - 1);
  const auto holder = [&](int i) { return i * in_load + (lane >> lane_bits); };
  const auto exists = [&](int i) { return holder(i) < count && n < d_state; };
  const auto element = [&](int i) { return (first + holder(i)) * d_state + n; };
  const float* before = op.state.before(op.sequences, sequence);
  float* after = op.state.after(op.sequences, sequence);
  float rates[kStepLoads][4] = {}, S[kStepLoads][4] = {};
#pragma unroll
  for (int i = 0; i < kStepLoads; ++i) {
    if (exists(i) && before) load_floats(before + element(i), S[i]);
    if (exists(i)) load_floats(op.A + element(i), rates[i]);
  }
  const float bias = op.dt_bias ? op.dt_bias[own] : 0, skip = op.D ? op.D[own] : 0;
  const int64_t token = op.sequences.begin(sequence);
  pdl_wait();

  if (length == 1) {
    const int column = width.quotient(first) * d_state + min(n, d_state - 4);
    const T *writers = op.B.row<T>(token) + column, *readers = op.C.row<T>(token) + column;
    const T B[] = {writers[0], writers[1], writers[2], writers[3]};
    const T C[] = {readers[0], readers[1], readers[2], readers[3]};
    const T z = op.z.data ? op.z.row<T>(token)[own] : T{};
    const float x = to_float(op.x.row<T>(token)[own]),
                dt = to_float(op.dt.row<T>(token)[own]) + bias;
    const float delta = op.dt_softplus ? softplus(dt) : dt;
    float sums[kStepLoads] = {}, y = skip * x;
#pragma unroll
    for (int i = 0; i < kStepLoads; ++i) {
      const float step = __shfl_sync(kFullMask, kLog2E * delta, holder(i));
      const float weighted = __shfl_sync(kFullMask, delta * x, holder(i));
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        S[i][e] = Decay<T>::of(step * rates[i][e]).step(S[i][e], weighted * to_float(B[e]));
        if (exists(i)) sums[i] = fmaf(S[i][e], to_float(C[e]), sums[i]);
      }
    }
#pragma unroll 1
    for (int bit = 0; bit < lane_bits; ++bit) {
#pragma unroll
      for (float& sum : sums) sum += __shfl_xor_sync(kFullMask, sum, 1 << bit);
    }
#pragma unroll
    for (int i = 0; i < kStepLoads; ++i) {
      const float sum = __shfl_sync(kFullMask, sums[i], lane << lane_bits);
      if (lane << lane_bits >> 5 == i) y += sum;
    }
    if (op.z.data) y *= silu(to_float(z));
    if (lane < count) static_cast<T*>(op.y)[token * op.channels + own] = from_float<T>(y);
  }
#pragma unroll
  for (int i = 0; i < kStepLoads; ++i) {
    if (exists(i)) store_floats(after + element(i), S[i]);
  }
}

// At least four lanes share a channel, so that a warp has no more channels than lanes.
inline int step_lane_bits(const DirectionalScan& op) {
  int bits = 2;
  while (4 << bits < op.d_state) ++bits;
  return bits;
}

inline int channels_in_step_warp(const DirectionalScan& op) {
  return 32 * kStepLoads >> step_lane_bits(op);
}

inline std::optional<Declined> step_declines(const DirectionalScan& op) {
  if (!op.state.out) return Declined::kOption;
  if (op.d_state > 4 * 32 || op.channels > 65535 * kStepWarps * channels_in_step_warp(op)) {
    return Declined::kTooLarge;
  }
  if (op.d_state % 4 || (op.groups > 1 && op.width % channels_in_step_warp(op))) {
    return Declined::kShape;
  }
  if (!aligned(16, op.A, op.state.in, op.state.out)) return Declined::kAlignment;
  return std::nullopt;
}

inline void run_step(const DirectionalScan& op, const Context& context) {
  if (op.sequences.count == 0) return;
  dim3 grid = row_of(op.sequences.count);
  grid.y = ceil_div(op.channels, kStepWarps * channels_in_step_warp(op));
  with_type(op.type, [&](auto type) {
    launch_pdl(selective_step<decltype(type)>, grid, 32 * kStepWarps, 0, context, op,
               step_lane_bits(op), FastDivmod(op.width));
  });
}

}  // namespace ssmrt::cuda::selective
