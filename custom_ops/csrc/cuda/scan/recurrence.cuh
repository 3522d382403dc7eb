// Recurrence<Op>: what one token does to the state of one head, in the scan kernels.
//
// The kernels know an op only through this policy and the fields that SsdScan and Mamba3Scan share.
// With the key k = B, the query q = C and the value v = x, they compute
//
//   S <- exp(log_decay) S + gamma v k^T        y = S q + skip v
//
// A policy turns a token's gates, its scalar inputs for the head, into those coefficients, and
// switches on the features that it needs:
//
//   kTrapezoid   the token before is added again, with the weight delta - gamma (k_state, x_state)
//   kRotary      keys and queries get a bias and a data-dependent rotation (angles, angle_state)
//   kMimo        a token has `rank` keys, queries and values (mimo_x, mimo_z, mimo_o)
//   kHeadNorm    a head's output may be RMS-normalised (norm_weight)
//   kBf16State   the state pool may hold bf16 as well as fp32
//
// The tensor-core kernels implement the first four only together, as Mamba-3 has them.
//
// To add a recurrence, specialise Recurrence and list the op's candidates, as ssd.cu does. A new
// term in the update, such as the delta rule's v - S k, is a new feature. List only the kernels
// that implement it, starting with the recurrent one.
#pragma once

#include "cuda/arch/math.cuh"
#include "ops/mamba3_scan.h"
#include "ops/ssd_scan.h"

namespace ssmrt::cuda {

// `delta` is the token's time step.
struct Coefficients {
  float delta, log_decay, gamma;
};

template <class Op>
struct Recurrence;

template <>
struct Recurrence<SsdScan> {
  static constexpr bool kTrapezoid = false, kRotary = false, kMimo = false, kHeadNorm = false;
  static constexpr bool kBf16State = true;
  static constexpr int kGates = 1;

  static SSMRT_INLINE int rank(const SsdScan&) { return 1; }
  // From one token of a sequence to the next that the scan meets.
  static SSMRT_INLINE int token_step(const SsdScan& op) { return op.reverse ? -1 : 1; }
  static SSMRT_INLINE const Rows& gate(const SsdScan& op, int) { return op.dt; }
  static SSMRT_INLINE bool skips_by_channel(const SsdScan& op) { return op.D_per_channel && op.D; }
  static __device__ __forceinline__ float skip(const SsdScan& op, int head, int channel) {
    return op.D ? op.D[op.D_per_channel ? head * op.head_dim + channel : head] : 0.0f;
  }

  __device__ __forceinline__ Recurrence(const SsdScan& scan, int head)
      : op(scan), dt_bias(op.dt_bias ? op.dt_bias[head] : 0.0f), A(op.A[head]) {}

  __device__ __forceinline__ Coefficients discretize(const float (&gates)[kGates]) const {
    const float dt = gates[0] + dt_bias;
    float delta = op.dt_softplus ? softplus(dt) : dt;
    delta = delta < op.dt_min ? op.dt_min : delta;
    delta = delta > op.dt_max ? op.dt_max : delta;
    return {delta, delta * A, delta};
  }

  const SsdScan& op;
  float dt_bias, A;
};

template <>
struct Recurrence<Mamba3Scan> {
  static constexpr bool kTrapezoid = true, kRotary = true, kMimo = true, kHeadNorm = true;
  static constexpr bool kBf16State = false;
  static constexpr int kGates = 3;

  static SSMRT_INLINE int rank(const Mamba3Scan& op) { return op.rank; }
  static SSMRT_INLINE int token_step(const Mamba3Scan&) { return 1; }
  static SSMRT_INLINE const Rows& gate(const Mamba3Scan& op, int i) {
    return i == 0 ? op.dt : i == 1 ? op.A : op.trap;
  }
  static SSMRT_INLINE bool skips_by_channel(const Mamba3Scan&) { return false; }
  static __device__ __forceinline__ float skip(const Mamba3Scan& op, int head, int) {
    return op.D ? op.D[head] : 0.0f;
  }

  __device__ __forceinline__ Recurrence(const Mamba3Scan& scan, int head)
      : op(scan), dt_bias(op.dt_bias ? op.dt_bias[head] : 0.0f) {}

  __device__ __forceinline__ float time_step(float raw_dt) const {
    const float dt = raw_dt + dt_bias, soft = softplus(dt);
    return op.decay == Mamba3Scan::Decay::kNone ? dt : soft;
  }

  __device__ __forceinline__ Coefficients discretize(const float (&gates)[kGates]) const {
    const float delta = time_step(gates[0]), A = gates[1], gamma = sigmoid(gates[2]) * delta;
    const float soft = softplus(A), heavy = A < 0 ? approx_reciprocal(1.0f - A) : 1.0f + A;
    const float rate = op.decay == Mamba3Scan::Decay::kSoftplus ? soft : heavy;
    const float log_decay = -(rate < op.A_floor ? op.A_floor : rate) * delta;
    return {delta, op.decay == Mamba3Scan::Decay::kNone ? A : log_decay, gamma};
  }

  const Mamba3Scan& op;
  float dt_bias;
};

// The token that the scan meets at `position` of a sequence.
template <class Op>
__device__ __forceinline__ int64_t token_at(const Op& op, int64_t sequence, int64_t position) {
  if (Recurrence<Op>::token_step(op) > 0) return op.sequences.begin(sequence) + position;
  return op.sequences.begin(sequence + 1) - 1 - position;
}

// The coefficients of a token whose gate number g is gate(g).
template <class Op, class Gate>
__device__ __forceinline__ Coefficients coefficients(const Recurrence<Op>& recurrence, Gate gate) {
  float gates[Recurrence<Op>::kGates];
#pragma unroll
  for (int g = 0; g < Recurrence<Op>::kGates; ++g) gates[g] = gate(g);
  return recurrence.discretize(gates);
}

// One element of mimo_x, mimo_z or mimo_o.
template <class Op>
__device__ __forceinline__ float mimo_factor(const Op& op, const float* factors, int head, int rank,
                                             int channel) {
  return factors ? factors[(head * op.rank + rank) * op.head_dim + channel] : 1.0f;
}

// Calls visit(T{}) with the element type of the op's state pool.
#pragma nv_exec_check_disable
template <class Op, class Visit>
SSMRT_INLINE void with_state_type(const Op& op, Visit visit) {
  if constexpr (Recurrence<Op>::kBf16State) {
    if (__builtin_expect(op.state.type == DType::kBFloat16, 0)) return visit(__nv_bfloat16{});
  }
  visit(float{});
}

}  // namespace ssmrt::cuda
