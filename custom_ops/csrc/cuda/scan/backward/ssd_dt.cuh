// The first and last kernels of the SSD scan's backward pass: from dt to the time steps and decays,
// and back. A warp owns one chunk of one head, with two tokens in each lane.
#pragma once

#include "cuda/scan/backward/ssd_plan.cuh"
#include "cuda/scan/recurrence.cuh"

namespace ssmrt::cuda::backward {

inline constexpr int kDtWarps = 8;

struct DtWarp {
  int64_t index, number, token;  // `token` is this lane's first
  int head, tokens;              // those of the chunk, from `token` on

  __device__ __forceinline__ explicit DtWarp(const SsdScan& op)
      : index(int64_t{blockIdx.x} * kDtWarps + threadIdx.x / 32),
        number(index / op.heads),
        head(index % op.heads) {}

  __device__ __forceinline__ void find_tokens(const SsdScan& op) {
    const Chunk chunk = SsdChunks{op.sequences}[number];
    token = op.sequences.begin(chunk.sequence) + chunk.skipped + 2 * (threadIdx.x % 32);
    tokens = chunk.tokens - 2 * static_cast<int>(threadIdx.x % 32);
  }

  __device__ __forceinline__ float dt(const SsdScan& op, int i) const {
    return read(op.type, op.dt, token + i, head);
  }
};

__device__ __forceinline__ float2 lanes_pair(const float* values) {
  return reinterpret_cast<const float2*>(values)[threadIdx.x % 32];
}

// The exponents are summed in float64, so that one large delta does not blur the decays after it.
__global__ void __launch_bounds__(32 * kDtWarps)
    ssd_bwd_cumsum(const __grid_constant__ SsdScan op, ChunkDecays* all, int64_t chunks) {
  constexpr float kVanished = -160;  // a power of two below fp32's range
  DtWarp warp(op);
  if (warp.number >= chunks) return;
  warp.find_tokens(op);
  float deltas[2] = {}, own[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (i >= warp.tokens) continue;
    const Coefficients step = Recurrence<SsdScan>(op, warp.head).discretize({warp.dt(op, i)});
    deltas[i] = step.delta;
    own[i] = kLog2E * step.log_decay < kVanished ? kVanished : kLog2E * step.log_decay;
  }
  const double second = warp_inclusive_sum(double{own[0]} + own[1]);
  const double exponents[] = {second - own[1], second}, total = __shfl_sync(kFullMask, second, 31);
  ChunkDecays& found = all[warp.index];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int t = 2 * (threadIdx.x % 32) + i;
    const float exponent = exponents[i], until_end = exp2f(total - exponents[i]);
    found.delta[t] = deltas[i];
    found.since_start[t] = exp2f(exponent);
    found.until_end[t] = until_end;
    found.carried[t] = until_end * deltas[i];
    found.exponent[t] = exponent;
    found.remainder[t] = exponents[i] - exponent;
  }
}

// Each has a copy for each chunk.
struct ParameterSums {
  PartialSums A, D, dt_bias;
};

// A token's decay lies on every path from a token before it, or from the old state, to a token from
// it on, or to the new state.
__global__ void __launch_bounds__(32 * kDtWarps)
    ssd_bwd_dt(const __grid_constant__ Backward<SsdScan> backward,
               const __grid_constant__ SsdPlan plan, ParameterSums sums) {
  const SsdScan& op = backward.scan;
  DtWarp warp(op);
  if (warp.number >= sums.A.count) return;
  warp.find_tokens(op);
  const int lane = threadIdx.x % 32;
  const bool used = __any_sync(kFullMask, warp.tokens > 0);

  float2 from = {}, across = {}, written = {}, read = {}, overlap = {};
  float skipped = 0;
  const auto add = [](float2& sum, const float* values) {
    const float2 pair = lanes_pair(values);
    sum = {sum.x + pair.x, sum.y + pair.y};
  };
  for (int64_t slice = 0; slice < plan.slices; ++slice) {
    const ChunkTerms* terms = plan.terms + (warp.index * plan.slices + slice) * plan.passes;
    for (int64_t pass = 0; used && pass < plan.passes; ++pass) {
      add(from, terms[pass].pairs_from);
      add(across, terms[pass].pairs_across);
      add(written, terms[pass].written);
      add(read, terms[pass].read);
      add(overlap, terms[pass].overlap);
    }
    for (int i = lane; op.D && i < clipped(op.head_dim - slice * kSide); i += 32) {
      const float share = used ? terms->skipped[i] : 0;
      skipped += share;
      if (!op.D_per_channel) continue;
      sums.D[warp.number][warp.head * op.head_dim + slice * kSide + i] = share;
    }
  }

  const ChunkDecays& decays = plan.decays[warp.index];
  const float2 since_start = lanes_pair(decays.since_start), carried = lanes_pair(decays.carried);
  const float2 later = suffix_sums({since_start.x * read.x, since_start.y * read.y});
  const float2 earlier = exclusive_prefix_sums({carried.x * written.x, carried.y * written.y});
  const float through = decays.since_start[kSide - 1] * warp_sum(overlap.x + overlap.y);
  float A_gradient = 0, bias_gradient = 0;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (i >= warp.tokens) continue;
    const auto own = [i](float2 pair) { return i ? pair.y : pair.x; };
    const float of_exponent = own(across) + own(later) + own(earlier) + through;
    const float of_weight = own(from) + decays.until_end[2 * lane + i] * own(written);
    const float dt = warp.dt(op, i) + Recurrence<SsdScan>(op, warp.head).dt_bias;
    const float unclamped = op.dt_softplus ? softplus(dt) : dt;
    const float slope = op.dt_softplus ? sigmoid(dt) : 1.0f;
    const bool clamped = unclamped < op.dt_min || unclamped > op.dt_max;
    const float gradient = clamped ? 0 : slope * fmaf(op.A[warp.head], of_exponent, of_weight);
    write(op.type, backward.gradients.dt, (warp.token + i) * op.heads + warp.head, gradient);
    A_gradient = fmaf(decays.delta[2 * lane + i], of_exponent, A_gradient);
    bias_gradient += gradient;
  }
  const auto leave = [&](const PartialSums& to, float share) {
    share = warp_sum(share);
    if (lane == 0) to[warp.number][warp.head] = share;
  };
  leave(sums.A, A_gradient);
  if (op.dt_bias) leave(sums.dt_bias, bias_gradient);
  if (op.D && !op.D_per_channel) leave(sums.D, skipped);
}

}  // namespace ssmrt::cuda::backward
