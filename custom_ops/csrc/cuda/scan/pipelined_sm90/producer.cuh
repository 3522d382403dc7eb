// The warpgroup that fills the stages. Each warp has a stage of its own, for which it starts the
// copies of x and B and works out the weights. In Mamba-3 all four add the turns of every chunk.
#pragma once

#include "cuda/scan/pipelined_sm90/angles.cuh"

namespace ssmrt::cuda::pipeline {

template <class V>
class Feeder {
 public:
  __device__ __forceinline__ Feeder(const typename V::Op& op, const Plan& plan, const Job& job)
      : op_(op),
        plan_(plan),
        job_(job),
        work_(job.work),
        memory_(Memory<V>::shared()),
        stage_(uniform_warp()),
        dt_bias_(dt_bias_of(op, job.work.head)) {
    if constexpr (!V::kRotates) rate_ = op.A[work_.head];
  }

  // Starts the block's first boxes before the warpgroups part ways. By the warps that have just set
  // up the stages' barriers.
  static __device__ __forceinline__ void prime(const Plan& plan, const Job& job, int warp) {
    if (warp >= kStages || job.sequence < 0 || job.chunks == 0) return;
    if (job.is_whole<V>(warp - job.lead)) copy_boxes(plan, job, warp - job.lead);
  }

  __device__ __forceinline__ void run() {
    if (job_.chunks == 0) return;
    const int first = job_.first_turn<kStages>(-job_.lead, stage_);
    fetch_steps(first);
    if constexpr (V::kRotates) {
      Turner<V> turner(op_, job_, dt_bias_);
#pragma unroll 1
      for (int chunk = 0; chunk < job_.chunks; ++chunk) {
        turner.advance(chunk);
        const int stage = job_.stage(chunk);
        mbarrier_wait(memory_.used(stage), job_.phase(chunk) ^ 1);
        if (stage == stage_) start_copies(chunk);
        turner.store(memory_.turns[stage]);
        if (stage == stage_) weigh(chunk);
        mbarrier_arrive(memory_.fed(stage));
        if (stage == stage_) look_ahead(chunk);
      }
      turner.leave();
    } else {
#pragma unroll 1
      for (int chunk = first; chunk < job_.chunks; chunk += kStages) {
        mbarrier_wait(memory_.used(stage_), job_.phase(chunk) ^ 1);
        start_copies(chunk);
        weigh(chunk);
        mbarrier_arrive(memory_.fed(stage_));
        look_ahead(chunk);
      }
    }
  }

 private:
  using T = typename V::T;
  // A lane weighs two rows. It needs their tokens, and in Mamba-3 the one after.
  static constexpr int kSteps = (V::kMimo ? 1 : 2) + V::kRotates;

  static __device__ __forceinline__ int lane() { return threadIdx.x % 32; }
  static __device__ __forceinline__ int token_of(int chunk, int i) {
    return chunk * V::kTokens + (2 * lane() >> V::kShift) + i;
  }

  __device__ __forceinline__ void start_copies(int chunk) const {
    if (__builtin_expect(!job_.is_whole<V>(chunk), 0)) return copy_tail(chunk * V::kTokens);
    if (job_.round > 0 || job_.lead + chunk >= kStages) copy_boxes(plan_, job_, chunk);
  }

  static __device__ __forceinline__ void copy_boxes(const Plan& plan, const Job& job, int chunk) {
    if (!elect_one()) return;
    Memory<V>& memory = Memory<V>::shared();
    const ChunkWork& work = job.work;
    const int stage = job.stage(chunk), token = work.first + chunk * V::kTokens;
    const uint32_t fed = memory.fed(stage);
    mbarrier_arrive_expect_tx(fed, (kTileBytes >> V::kShift) + kSlabs * kTileBytes);
    tma_load(memory.landed_x(stage), plan.x, {token, work.head, work.channel}, fed);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      tma_load(memory.stages[stage].B[slab], plan.B, {token, work.group, slab * kTileSide}, fed);
    }
  }

  // A box would bring along the next sequence's tokens, which may not be finite.
  __device__ __forceinline__ void copy_tail(int at) const {
    const int tokens = work_.length - at, piece = lane() % 8, d_state = op_.d_state;
    const int channel = work_.channel + 8 * piece;
#pragma unroll 1
    for (int row = lane() / 8; row < kChunkRows; row += 4) {
      const int offset = swizzle_offset(row, piece);
      if (row < V::kTokens) {
        cp_async(
            shared_address(memory_.landed_x(stage_)) + offset,
            op_.x.template row<T>(work_.first + at + row) + work_.head * op_.head_dim + channel,
            row < tokens && channel < op_.head_dim);
      }
      const int token = row >> V::kShift, rank = row % (1 << V::kShift);
      const T* B = op_.B.template row<T>(work_.first + at + token) +
                   (rank * op_.groups + work_.group) * d_state;
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        const int n = slab * kTileSide + 8 * piece;
        cp_async(shared_address(memory_.stages[stage_].B[slab]) + offset, B + n,
                 token < tokens && rank < rank_of(op_) && n < d_state);
      }
    }
    cp_async_commit();
    cp_async_wait();
    V::Mma::fence_shared();
    if (lane() == 0) mbarrier_arrive(memory_.fed(stage_));  // in place of announcing boxes
  }

  __device__ __forceinline__ void fetch_steps(int chunk) {
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      const int64_t token = work_.first + min(token_of(chunk, i), work_.rest - 1);
      dt_[i].fetch(op_.dt.template row<T>(token) + work_.head);
      if constexpr (V::kRotates) {
        A_[i].fetch(op_.A.template row<T>(token) + work_.head);
        trap_[i].fetch(op_.trap.template row<T>(token) + work_.head);
      }
    }
  }

  __device__ __forceinline__ void weigh(int chunk) const {
    ScanStep steps[3] = {};
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      const float dt = dt_[i].value() + dt_bias_;
      ScanStep step;
      if constexpr (V::kRotates) {
        step = scan_step(op_, dt, A_[i].value(), trap_[i].value());
      } else {
        step = scan_step(op_, dt, rate_);
      }
      steps[i] = token_of(chunk, i) < work_.rest ? step : ScanStep{};
    }
    constexpr int kSecond = !V::kMimo;  // the token of the lane's second row
    Weights& weights = memory_.weights[stage_];
    const float4 rows = weigh_rows<typename V::Op>(weights, V::kShift, {steps[0], steps[kSecond]},
                                                   {steps[1], steps[kSecond + 1]});
    const float end = __shfl_sync(kFullMask, rows.y, lane() | 7);
    reinterpret_cast<float2*>(weights.passing)[lane()] =
        make_float2(rows.z * approx_exp2(end - rows.x), rows.w * approx_exp2(end - rows.y));
    float* leaving = weights.leaving + 2 * lane();
    *reinterpret_cast<uint2*>(leaving) = PairWeights<T>::encode({leaving[0], leaving[1]});
  }

  // The stages cover the latency of L2, but not that of device memory.
  __device__ __forceinline__ void look_ahead(int chunk) {
    const int next = chunk + kStages;
    if (next < job_.chunks) {
      fetch_steps(next);
      const int token = work_.first + next * V::kTokens;
      if (elect_one()) {
        tma_prefetch(plan_.x, {token, work_.head, work_.channel});
        if (work_.head % 16 < kSlabs) {
          tma_prefetch(plan_.B, {token, work_.group, work_.head % 16 * kTileSide});
        }
      }
    }
    if constexpr (V::kRotates) {
#pragma unroll
      for (int token = lane(); token < V::kTokens; token += 32) {
        const int at = min(next * V::kTokens + token, work_.length - 1);
        if (op_.pairs > 0) prefetch_to_l2(angles_of<T>(op_, work_.first + at, work_.head));
      }
    }
    if (!op_.z.data || chunk < 0) return;
#pragma unroll
    for (int token = lane(); token < V::kTokens; token += 32) {
      const int at = min(chunk * V::kTokens + token, work_.length - 1);
      prefetch_to_l2(op_.z.template row<T>(work_.first + at) + work_.head * op_.head_dim +
                     work_.channel);
    }
  }

  const typename V::Op& op_;
  const Plan& plan_;
  const Job& job_;
  const ChunkWork& work_;
  Memory<V>& memory_;
  int stage_;
  float dt_bias_, rate_;
  Fetched<T> dt_[kSteps], A_[kSteps], trap_[kSteps];
};

}  // namespace ssmrt::cuda::pipeline
