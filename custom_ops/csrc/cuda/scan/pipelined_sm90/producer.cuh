// The producer warpgroup. Each warp owns one stage, for which it starts the TMA loads of x and B
// and computes the weights. With kRotary, all four also compute every chunk's cosines and sines.
#pragma once

#include "cuda/scan/pipelined_sm90/angles.cuh"

namespace ssmrt::cuda::pipelined {

template <class V>
class Producer {
 public:
  __device__ __forceinline__ Producer(const typename V::Op& op, const Plan& plan, const Job& job)
      : op_(op),
        plan_(plan),
        job_(job),
        work_(job.work),
        memory_(Memory<V>::shared()),
        stage_(uniform_warp()),
        recurrence_(op, job.work.head) {}

  // Starts the block's first loads before the warpgroups take their roles. The warps that call it
  // have just initialised the stages' mbarriers.
  static __device__ __forceinline__ void start_first_loads(const Plan& plan, const Job& job,
                                                           int warp) {
    if (warp >= kStages || job.sequence < 0 || job.chunks == 0) return;
    if (job.is_full<V>(warp - job.lead)) load_by_tma(plan, job, warp - job.lead);
  }

  __device__ __forceinline__ void run() {
    if (job_.chunks == 0) return;
    const int first = job_.first_chunk_of<kStages>(-job_.lead, stage_);
    fetch_gates(first);
    if constexpr (V::kRotary) {
      AngleTable<V> angles(op_, job_, recurrence_);
#pragma unroll 1
      for (int chunk = 0; chunk < job_.chunks; ++chunk) {
        angles.advance(chunk);
        const int stage = job_.stage(chunk);
        mbarrier_wait(memory_.empty(stage), job_.phase(chunk) ^ 1);
        if (stage == stage_) load_chunk(chunk);
        angles.store(memory_.cos_sin[stage]);
        if (stage == stage_) weigh(chunk);
        mbarrier_arrive(memory_.full(stage));
        if (stage == stage_) prefetch_inputs(chunk);
      }
      angles.store_angle_state();
    } else {
#pragma unroll 1
      for (int chunk = first; chunk < job_.chunks; chunk += kStages) {
        mbarrier_wait(memory_.empty(stage_), job_.phase(chunk) ^ 1);
        load_chunk(chunk);
        weigh(chunk);
        mbarrier_arrive(memory_.full(stage_));
        prefetch_inputs(chunk);
      }
    }
  }

 private:
  using R = typename V::R;
  using T = typename V::T;
  // A lane weighs two rows. It needs their tokens, and for the trapezoid rule the one after.
  static constexpr int kLaneTokens = (V::kMimo ? 1 : 2) + R::kTrapezoid;

  static __device__ __forceinline__ int lane() { return threadIdx.x % 32; }
  static __device__ __forceinline__ int token_of(int chunk, int i) {
    return chunk * V::kTokens + (2 * lane() >> V::kShift) + i;
  }

  __device__ __forceinline__ void load_chunk(int chunk) const {
    if (__builtin_expect(!job_.is_full<V>(chunk), 0)) return load_tail(chunk * V::kTokens);
    if (job_.round > 0 || job_.lead + chunk >= kStages) load_by_tma(plan_, job_, chunk);
  }

  static __device__ __forceinline__ void load_by_tma(const Plan& plan, const Job& job, int chunk) {
    if (!elect_one()) return;
    Memory<V>& memory = Memory<V>::shared();
    const ChunkWork& work = job.work;
    const int stage = job.stage(chunk), token = work.first + chunk * V::kTokens;
    const uint32_t full = memory.full(stage);
    mbarrier_arrive_expect_tx(full, (kTileBytes >> V::kShift) + kSlabs * kTileBytes);
    tma_load(memory.loaded_x(stage), plan.x, {token, work.head, work.channel}, full);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      tma_load(memory.stages[stage].B[slab], plan.B,
               {token, work.group, work.first_state + slab * kTileSide}, full);
    }
  }

  // A partial chunk uses cp.async. TMA would also load the next sequence's tokens, perhaps NaN.
  __device__ __forceinline__ void load_tail(int at) const {
    const int tokens = work_.length - at, vector = lane() % 8, d_state = op_.d_state;
    const int channel = work_.channel + 8 * vector;
#pragma unroll 1
    for (int row = lane() / 8; row < kChunkRows; row += 4) {
      const int offset = swizzle_offset(row, vector);
      if (row < V::kTokens) {
        cp_async(
            shared_address(memory_.loaded_x(stage_)) + offset,
            op_.x.template row<T>(work_.first + at + row) + work_.head * op_.head_dim + channel,
            row < tokens && channel < op_.head_dim);
      }
      const int token = row >> V::kShift, rank = row % (1 << V::kShift);
      const T* B = op_.B.template row<T>(work_.first + at + token) +
                   (rank * op_.groups + work_.group) * d_state;
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        const int n = work_.first_state + slab * kTileSide + 8 * vector;
        cp_async(shared_address(memory_.stages[stage_].B[slab]) + offset, B + n,
                 token < tokens && rank < R::rank(op_) && n < d_state);
      }
    }
    cp_async_commit();
    cp_async_wait();
    V::Mma::fence_shared();
    if (lane() == 0) mbarrier_arrive(memory_.full(stage_));  // in place of the TMA's arrival
  }

  __device__ __forceinline__ void fetch_gates(int chunk) {
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      const int64_t token = work_.first + min(token_of(chunk, i), work_.rest - 1);
#pragma unroll
      for (int g = 0; g < R::kGates; ++g) {
        gates_[i][g].fetch(R::gate(op_, g).template row<T>(token) + work_.head);
      }
    }
  }

  __device__ __forceinline__ void weigh(int chunk) const {
    Coefficients steps[3] = {};
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      const Coefficients step =
          coefficients(recurrence_, [&](int g) { return gates_[i][g].value(); });
      steps[i] = token_of(chunk, i) < work_.rest ? step : Coefficients{};
    }
    constexpr int kSecond = !V::kMimo;  // the token of the lane's second row
    StageWeights& weights = memory_.weights[stage_];
    const float4 rows = weigh_rows<typename V::Op>(weights, V::kShift, {steps[0], steps[kSecond]},
                                                   {steps[1], steps[kSecond + 1]});
    const float end = __shfl_sync(kFullMask, rows.y, lane() | 7);
    reinterpret_cast<float2*>(weights.passing)[lane()] =
        make_float2(rows.z * approx_exp2(end - rows.x), rows.w * approx_exp2(end - rows.y));
    float* leaving = weights.leaving + 2 * lane();
    *reinterpret_cast<uint2*>(leaving) = PairWeights<T>::encode({leaving[0], leaving[1]});
  }

  // The stages hide the latency of L2. This hides that of DRAM.
  __device__ __forceinline__ void prefetch_inputs(int chunk) {
    const int next = chunk + kStages;
    if (next < job_.chunks) {
      fetch_gates(next);
      const int token = work_.first + next * V::kTokens;
      if (elect_one()) {
        tma_prefetch(plan_.x, {token, work_.head, work_.channel});
        if (work_.head % 16 < kSlabs) {
          tma_prefetch(plan_.B,
                       {token, work_.group, work_.first_state + work_.head % 16 * kTileSide});
        }
      }
    }
    if constexpr (V::kRotary) {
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
  R recurrence_;
  LazyLoad<T> gates_[kLaneTokens][R::kGates];
};

}  // namespace ssmrt::cuda::pipelined
