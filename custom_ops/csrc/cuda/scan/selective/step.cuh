// The selective scan's decode step. A thread owns four elements of a channel's state, so the pool
// moves in whole lines. It takes them through several sequences, whose loads are in flight together
// and which share its weights. Memory bandwidth bounds the kernel.
#pragma once

#include "cuda/arch/pdl.cuh"
#include "cuda/scan/prefill_or_decode.h"
#include "cuda/scan/selective/arithmetic.cuh"
#include "ops/directional_scan.h"

namespace ssmrt::cuda::selective {

inline constexpr int kStepThreads = 128, kStepSequences = 4;

// Takes the sequences of fewer than kShortestPrefill tokens. 2^lane_bits lanes share a channel.
template <class T>
__global__ void __launch_bounds__(kStepThreads)
    selective_step(const __grid_constant__ DirectionalScan op, int lane_bits) {
  static_assert(kShortestPrefill == 2);
  pdl_launch_dependents();
  const int thread = blockIdx.y * kStepThreads + threadIdx.x, d_state = op.d_state;
  // Lanes past the last channel or element repeat it, and count for nothing.
  const int channel = min(thread >> lane_bits, static_cast<int>(op.channels) - 1);
  const int lane = thread & ((1 << lane_bits) - 1), n = min(4 * lane, d_state - 4);
  const bool exists = thread >> lane_bits == channel && n == 4 * lane;
  const int element = channel * d_state + n;
  const int column = channel / static_cast<int>(op.width) * d_state + n;

  float rates[4], S[kStepSequences][4] = {};
  load_floats(op.A + element, rates);
  const float bias = op.dt_bias ? op.dt_bias[channel] : 0, skip = op.D ? op.D[channel] : 0;
  int token[kStepSequences];  // negative if the sequence has none
  float* after[kStepSequences] = {};
#pragma unroll
  for (int i = 0; i < kStepSequences; ++i) {
    const int64_t b = blockIdx.x * int64_t{kStepSequences} + i;
    const int length = b < op.sequences.count ? op.sequences.length(b) : kShortestPrefill;
    token[i] = length == 1 ? op.sequences.begin(b) : -1;
    if (length >= kShortestPrefill) continue;
    if (const float* before = op.state.before(op.sequences, b)) load_floats(before + element, S[i]);
    after[i] = op.state.after(op.sequences, b) + element;
  }
  pdl_wait();

  struct {
    T x, dt, z, B[4], C[4];
  } inputs[kStepSequences] = {};
#pragma unroll
  for (int i = 0; i < kStepSequences; ++i) {
    if (token[i] < 0) continue;
    inputs[i].x = op.x.row<T>(token[i])[channel];
    inputs[i].dt = op.dt.row<T>(token[i])[channel];
    if (op.z.data) inputs[i].z = op.z.row<T>(token[i])[channel];
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      inputs[i].B[e] = op.B.row<T>(token[i])[column + e];
      inputs[i].C[e] = op.C.row<T>(token[i])[column + e];
    }
  }
#pragma unroll
  for (int i = 0; i < kStepSequences; ++i) {
    if (token[i] >= 0) {
      const float x = to_float(inputs[i].x), dt = to_float(inputs[i].dt) + bias;
      const float delta = op.dt_softplus ? softplus(dt) : dt;
      float y = 0;
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        S[i][e] = Decay<T>::of(kLog2E * delta * rates[e])
                      .step(S[i][e], delta * x * to_float(inputs[i].B[e]));
        y = fmaf(S[i][e], to_float(inputs[i].C[e]), y);
      }
      y = exists ? y : 0;
      for (int bit = 0; bit < lane_bits; ++bit) y += __shfl_xor_sync(kFullMask, y, 1 << bit);
      y = fmaf(skip, x, y) * (op.z.data ? silu(to_float(inputs[i].z)) : 1);
      if (exists && n == 0) static_cast<T*>(op.y)[token[i] * op.channels + channel] = from_float<T>(y);
    }
    if (exists && after[i]) store_floats(after[i], S[i]);
  }
}

inline int step_lane_bits(const DirectionalScan& op) {
  int bits = 0;
  while (4 << bits < op.d_state) ++bits;
  return bits;
}

inline std::optional<Declined> step_declines(const DirectionalScan& op) {
  if (!op.state.out) return Declined::kOption;
  if (op.d_state % 4) return Declined::kShape;
  if (op.d_state > 4 * 32 || op.sequences.tokens > INT32_MAX ||
      op.channels << step_lane_bits(op) > 65535 * kStepThreads) {
    return Declined::kTooLarge;
  }
  if (!aligned(16, op.A, op.state.in, op.state.out)) return Declined::kAlignment;
  return std::nullopt;
}

inline void run_step(const DirectionalScan& op, const Context& context) {
  const int bits = step_lane_bits(op);
  dim3 grid = row_of(ceil_div(op.sequences.count, kStepSequences));
  grid.y = ceil_div(op.channels << bits, kStepThreads);
  with_type(op.type, [&](auto type) {
    launch_pdl(selective_step<decltype(type)>, grid, kStepThreads, 0, context, op, bits);
  });
}

}  // namespace ssmrt::cuda::selective
