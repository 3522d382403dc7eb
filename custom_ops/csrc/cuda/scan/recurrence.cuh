// What one token does to one head's state, in Mamba-2 and Mamba-3. The kernels that serve both ops
// differ only through this file and `if constexpr (kIsMamba3<Op>)`.
#pragma once

#include "cuda/arch/math.cuh"
#include "ops/mamba3_scan.h"
#include "ops/ssd_scan.h"

namespace ssmrt::cuda {

template <class Op>
inline constexpr bool kIsMamba3 = std::is_same_v<Op, Mamba3Scan>;

SSMRT_INLINE int rank_of(const SsdScan&) { return 1; }
SSMRT_INLINE int rank_of(const Mamba3Scan& op) { return op.rank; }

// S <- exp(log_decay) (S + (delta - own) U_before) + own U, where U is the token's outer product.
struct ScanStep {
  float delta, log_decay, own;
};

template <class Op>
__device__ __forceinline__ float dt_bias_of(const Op& op, int head) {
  return op.dt_bias ? op.dt_bias[head] : 0.0f;
}

// `dt` includes its bias.
__device__ __forceinline__ ScanStep scan_step(const SsdScan& op, float dt, float A) {
  float delta = op.dt_softplus ? softplus(dt) : dt;
  delta = delta < op.dt_min ? op.dt_min : delta;
  delta = delta > op.dt_max ? op.dt_max : delta;
  return {delta, delta * A, delta};
}

__device__ __forceinline__ float delta_of(const Mamba3Scan& op, float dt) {
  const float soft = softplus(dt);
  return op.decay == Mamba3Scan::Decay::kNone ? dt : soft;
}

__device__ __forceinline__ ScanStep scan_step(const Mamba3Scan& op, float dt, float A, float trap) {
  const float delta = delta_of(op, dt), own = sigmoid(trap) * delta;
  const float soft = softplus(A), heavy = A < 0 ? approx_reciprocal(1.0f - A) : 1.0f + A;
  const float rate = op.decay == Mamba3Scan::Decay::kSoftplus ? soft : heavy;
  const float log_decay = -(rate < op.A_floor ? op.A_floor : rate) * delta;
  return {delta, op.decay == Mamba3Scan::Decay::kNone ? A : log_decay, own};
}

// The weight of x in the output of one channel.
__device__ __forceinline__ float skip_of(const SsdScan& op, int head, int channel) {
  return op.D ? op.D[op.D_per_channel ? head * op.head_dim + channel : head] : 0.0f;
}

__device__ __forceinline__ float skip_of(const Mamba3Scan& op, int head, int) {
  return op.D ? op.D[head] : 0.0f;
}

// One element of mimo_x, mimo_z or mimo_o.
__device__ __forceinline__ float mimo_factor(const Mamba3Scan& op, const float* factors, int head,
                                             int rank, int channel) {
  return factors ? factors[(head * op.rank + rank) * op.head_dim + channel] : 1.0f;
}

}  // namespace ssmrt::cuda
