// The Mamba-2 instruction. A warp takes four channels, with its lanes across d_state. It loads
// their state before it waits for the token.
#pragma once

#include "cuda/arch/math.cuh"
#include "cuda/arch/warp_reduce.cuh"
#include "cuda/persistent/mailbox.cuh"

namespace ssmrt::cuda::persistent {

template <class Stored>
class SsdChannels {
 public:
  __device__ __forceinline__ SsdChannels(const Ssd& op, const Sequence& sequence)
      : op_(op), sequence_(sequence) {}

  __device__ __forceinline__ void load(int channel) {
    channel_ = head_ = channel;
    op_.head_dim.divmod(head_);
    each_four([&](Vector<Stored, 4>& four, Stored* stored) {
      four = sequence_.resumes ? Vector<Stored, 4>::load(stored) : Vector<Stored, 4>{};
    });
    A_ = op_.A[head_];
    dt_bias_ = op_.dt_bias ? op_.dt_bias[head_] : 0;
    D_ = op_.D ? op_.D[op_.D_per_channel ? channel + lane() / 8 : head_] : 0;
  }

  // Lanes 8 r to 8 r + 7 get the inputs of channel r.
  __device__ __forceinline__ void receive(const Mailbox& mailbox) {
    const int own = channel_ + lane() / 8;
    mailbox.receive({op_.x.offset + own, op_.dt.offset + head_, op_.z ? op_.z.offset + own : -1},
                    inputs_);
  }

  // `B` is followed by C.
  __device__ __forceinline__ void advance(const float* B, const Mailbox& mailbox) {
    const float dt = inputs_[1] + dt_bias_;
    float delta = op_.dt_softplus ? softplus(dt) : dt;
    delta = delta < op_.dt_min ? op_.dt_min : delta;
    delta = delta > op_.dt_max ? op_.dt_max : delta;
    const float decay_less_1 = exp2_minus_one(kLog2E * delta * A_);
    float x[4], sums[4] = {};
#pragma unroll
    for (int r = 0; r < 4; ++r) x[r] = delta * __shfl_sync(kFullMask, inputs_[0], 8 * r);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int n = 128 * chunk + 4 * lane();
      if (n >= op_.d_state) break;
      float keys[4], queries[4], S[4];
      load_floats(B + n, keys);
      load_floats(B + op_.d_state + n, queries);
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        state_[chunk][r].upcast(S);
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          S[e] = fmaf(x[r], keys[e], fmaf(decay_less_1, S[e], S[e]));
          sums[r] = fmaf(S[e], queries[e], sums[r]);
        }
        state_[chunk][r] = Vector<Stored, 4>::downcast(S);
      }
    }
    warp_reduce_scatter<1>(sums);
    const float y = fmaf(D_, inputs_[0], warp_sum(sums[0], 8)) * (op_.z ? silu(inputs_[2]) : 1.0f);
    if (lane() % 8 == 0) mailbox.post(op_.y, channel_ + lane() / 8, y);
    each_four([](const Vector<Stored, 4>& four, Stored* stored) { four.store(stored); });
  }

 private:
  static constexpr int kChunks = kMostState / 128;

  static __device__ __forceinline__ int lane() { return threadIdx.x % 32; }

  template <class Visit>
  __device__ __forceinline__ void each_four(Visit visit) {
    Stored* first = static_cast<Stored*>(op_.pool) +
                    (sequence_.slot * op_.channels + channel_) * op_.d_state + 4 * lane();
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (128 * chunk + 4 * lane() >= op_.d_state) break;
#pragma unroll
      for (int r = 0; r < 4; ++r) visit(state_[chunk][r], first + r * op_.d_state + 128 * chunk);
    }
  }

  const Ssd& op_;
  const Sequence& sequence_;
  int channel_, head_;
  Vector<Stored, 4> state_[kChunks][4];
  float A_, dt_bias_, D_, inputs_[3];  // x, dt and z
};

// The last warps, which are the likeliest to have no channels, receive B and C for the block.
template <class Stored>
__device__ __forceinline__ void run_ssd(const Ssd& op, const Sequence& sequence,
                                        const Mailbox& mailbox) {
  int group = blockIdx.x;
  const int first = op.group_blocks.divmod(group) * op.block_quads;
  const int end = min(first + op.block_quads, op.group_quads);
  if (4 * group * op.group_quads >= op.channels || first >= end) return;

  SsdChannels<Stored> channels(op, sequence);
  float* B = in_shared(op.scratch);
  bool has_B = false;
#pragma unroll 1
  for (int quad = first + threadIdx.x / 32; quad < end || !has_B; quad += kConsumerWarps) {
    if (quad < end) {
      channels.load(4 * (group * op.group_quads + quad));
      channels.receive(mailbox);
    }
    if (!has_B) {
      if (const int at = 4 * (kConsumers - 1 - threadIdx.x); at < 2 * op.d_state) {
        const int from = at < op.d_state ? op.B.offset + at : op.C.offset + at - op.d_state;
        float four[1][4];
        mailbox.read({Space::kMailbox, from + group * op.d_state}, 0, 0, 1, four);
        store_floats(B + at, four[0]);
      }
      sync_consumers();
      has_B = true;
    }
    if (quad < end) channels.advance(B, mailbox);
  }
}

}  // namespace ssmrt::cuda::persistent
