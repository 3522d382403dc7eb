// The Mamba-2 instruction. A warp takes four channels, with its lanes across d_state. It loads
// their state before it waits for the token.
#pragma once

#include "cuda/arch/math.cuh"
#include "cuda/arch/warp_reduce.cuh"
#include "cuda/persistent/mailbox.cuh"

namespace ssmrt::cuda::persistent {

// d_state has up to kChunks times 128 elements. Lanes 8 r to 8 r + 7 finish channel r.
template <class Stored, int kChunks>
class SsdChannels {
 public:
  __device__ __forceinline__ explicit SsdChannels(const Ssd& op) : op_(op), d_state_(op.d_state) {}

  __device__ __forceinline__ void receive(int channel, const Mailbox& mailbox) {
    int head = channel;
    op_.head_dim.divmod(head);
    const Sequence sequence = control().sequence;
    stored_ = static_cast<Stored*>(op_.pool) +
              (int64_t{sequence.slot} * op_.channels + channel) * d_state_ + 4 * lane();
    if (sequence.resumes()) {
      each_four([](Vector<Stored, 4>& four, Stored* stored) { four = four.load(stored); });
    }
    const int own = channel + lane() / 8, x_at = op_.x.offset + own;
    const float A = op_.A[head], dt_bias = op_.dt_bias ? op_.dt_bias[head] : 0;
    const float D = op_.D ? op_.D[op_.D_per_channel ? own : head] : 0;
    posted_ = op_.y.offset + own;

    float inputs[3][1];
    mailbox.receive({x_at, op_.dt.offset + head, op_.z ? op_.z.offset + own : x_at}, inputs);
    const float dt = inputs[1][0] + dt_bias;
    float delta = op_.dt_softplus ? softplus(dt) : dt;
    delta = delta < op_.dt_min ? op_.dt_min : delta;
    delta = delta > op_.dt_max ? op_.dt_max : delta;
    decay_less_1_ = exp2_minus_one(kLog2E * delta * A);
#pragma unroll
    for (int r = 0; r < 4; ++r) x_[r] = delta * __shfl_sync(kFullMask, inputs[0][0], 8 * r);
    skipped_ = D * inputs[0][0];
    gate_ = op_.z ? silu(inputs[2][0]) : 1.0f;
  }

  // `B` is followed by C.
  __device__ __forceinline__ void advance(const float* B, const Mailbox& mailbox) {
    float sums[4] = {};
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int n = 128 * chunk + 4 * lane();
      if (n >= d_state_) break;
      float keys[4], queries[4], S[4];
      load_floats(B + n, keys);
      load_floats(B + d_state_ + n, queries);
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        state_[chunk][r].upcast(S);
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          S[e] = fmaf(x_[r], keys[e], fmaf(decay_less_1_, S[e], S[e]));
          sums[r] = fmaf(S[e], queries[e], sums[r]);
        }
        state_[chunk][r] = Vector<Stored, 4>::downcast(S);
      }
    }
    warp_reduce_scatter<1>(sums);
    const float y = (warp_sum(sums[0], 8) + skipped_) * gate_;
    if (lane() % 8 == 0) mailbox.post(posted_, y);
    each_four([](const Vector<Stored, 4>& four, Stored* stored) { four.store(stored); });
  }

 private:
  static __device__ __forceinline__ int lane() { return threadIdx.x % 32; }

  template <class Visit>
  __device__ __forceinline__ void each_four(Visit visit) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (128 * chunk + 4 * lane() >= d_state_) break;
#pragma unroll
      for (int r = 0; r < 4; ++r) visit(state_[chunk][r], stored_ + r * d_state_ + 128 * chunk);
    }
  }

  const Ssd& op_;
  int d_state_, posted_ = 0;
  Stored* stored_ = nullptr;
  Vector<Stored, 4> state_[kChunks][4] = {};
  float x_[4] = {}, decay_less_1_ = 0, skipped_ = 0, gate_ = 0;
};

// The last warps, which are the likeliest to have no channels, receive B and C for the block.
template <class Stored, int kChunks>
__device__ __forceinline__ void run_ssd(const Ssd& op, int warp) {
  int group = blockIdx.x;
  const int first = op.group_blocks.divmod(group) * op.block_quads;
  const int end = min(first + op.block_quads, op.group_quads);
  if (4 * group * op.group_quads >= op.channels || first >= end) return;

  const Mailbox mailbox;
  float* B = in_shared(op.scratch);
  bool has_B = false;
#pragma unroll 1
  for (int quad = first + warp; quad < end || !has_B; quad += kConsumerWarps) {
    SsdChannels<Stored, kChunks> channels(op);
    if (quad < end) channels.receive(4 * (group * op.group_quads + quad), mailbox);
    if (!has_B) {
      if (const int at = 4 * (kConsumers - 1 - threadIdx.x); at < 2 * op.d_state) {
        const int from = at < op.d_state ? op.B.offset + at : op.C.offset + at - op.d_state;
        float four[1][4];
        mailbox.receive({from + group * op.d_state}, four);
        store_floats(B + at, four[0]);
      }
      sync_consumers();
      has_B = true;
    }
    if (quad < end) channels.advance(B, mailbox);
  }
}

__device__ __forceinline__ void run_ssd(const Ssd& op, int warp) {
  if (op.state_type != DType::kFloat32) return run_ssd<__nv_bfloat16, kMostState / 128>(op, warp);
  op.d_state <= 128 ? run_ssd<float, 1>(op, warp) : run_ssd<float, kMostState / 128>(op, warp);
}

}  // namespace ssmrt::cuda::persistent
