// The warpgroup that carries the state along the sequence, which is the scan's only serial chain:
//
//   S <- decay S + X^T diag(leaving) B
//
// S (channels x d_state) stays in fp32 accumulators. Before each chunk, its output consumer gets
// a 16-bit copy through shared memory. This must be the block's first warpgroup.
#pragma once

#include "cuda/scan/pipelined_sm90/job.cuh"

namespace ssmrt::cuda::pipelined {

template <class V>
class StateConsumer {
 public:
  __device__ __forceinline__ StateConsumer(const typename V::Op& op, const Plan& plan)
      : op_(op), plan_(plan), memory_(Memory<V>::shared()) {}

  __device__ __forceinline__ void run(const Job& job) {
    ChunkState<kSlabs> state;
    if (job.split <= 1 && job.chunks > 0) {
      state.load(op_, job.work, job.sequence);
      if constexpr (V::R::kTrapezoid)
        state.template add_previous_token<T>(op_, job.work, job.sequence);
    }
    if constexpr (V::kSplits) {
      if (plan_.splits.value() > 1 && !saves_partial(job)) {
        named_barrier_arrive(kPartialBarrier, kPartialThreads);
      }
      if (job.chunks == 0 && job.split > 0) {
        mbarrier_wait_cluster(memory_.partials_ready(), job.round % 2);
      }
    }
    if (job.chunks == 0) return;
    advance(job, state);
    if (job.ends_sequence()) state.store(op_, job.work, job.sequence);
  }

 private:
  using T = typename V::T;
  using Mma = typename V::Mma;

  static __device__ __forceinline__ bool saves_partial(const Job& job) {
    return job.lead > 0 && !job.ends_sequence();
  }

  // `decay` is that of this block's lead.
  __device__ __forceinline__ void add_partials(const Job& job, float decay,
                                               ChunkState<kSlabs>& state) const {
    mbarrier_wait_cluster(memory_.partials_ready(), job.round % 2);
#pragma unroll 1
    for (int back = 1; back < job.split; ++back) {
      const PartialState<kSlabs>& partial = plan_.partials[blockIdx.x - back];
      const float earlier = partial.decay;
      state.add(partial, decay);
      decay *= earlier;
    }
  }

  // What a chunk adds to the state, as loaded.
  struct Inputs {
    FragmentA x;
    uint2 leaving[8];
    float log2_decay;
  };

  // Shared memory is the bottleneck, so the next chunk's inputs are loaded while the GEMM runs.
  // With kRotary they are not, since the state would then wait for their rotation.
  __device__ __forceinline__ void advance(const Job& job, ChunkState<kSlabs>& state) {
    const int begin = V::kSplits ? -job.lead : 0, end = job.chunks;
    const int saved_at = saves_partial(job) ? begin + job.spacing : end;
    float log2_decay = 0;
    Inputs inputs;
    if (!V::kRotary) inputs = load(job, begin);
#pragma unroll 1
    for (int chunk = begin; chunk < end; ++chunk) {
      if constexpr (V::kSplits) {
        if (chunk == saved_at) {
          state.save(plan_.partials[blockIdx.x], approx_exp2(log2_decay));
          named_barrier_arrive(kPartialBarrier, kPartialThreads);
        }
        if (chunk == 0 && begin < 0) {
          add_partials(job, approx_exp2(log2_decay), state);
          inputs = load(job, 0);  // again, so that add_partials() has their registers
        }
      }
      const int stage = job.stage(chunk), consumer = job.consumer(chunk);
      if (chunk >= 0) copy_state(consumer, state);
      if constexpr (V::kRotary) {
        announce_state(consumer);
        inputs = load(job, chunk);
      }
      FragmentA x = weighted(inputs);
      log2_decay += inputs.log2_decay;
      state.scale(approx_exp2(inputs.log2_decay));
      start_update(state, x, stage);
      if constexpr (!V::kRotary) {
        if (chunk >= 0) announce_state(consumer);
        if (chunk + 1 < end) inputs = load(job, chunk + 1);
      }
      wgmma_wait<0>();
      for (Accumulator& slab : state.slabs) fence_registers(slab.at);
      if (chunk < 0) {
        mbarrier_arrive(memory_.empty(stage), 2);  // the lead has no output consumer
      } else {
        mbarrier_arrive(memory_.empty(stage));
      }
    }
  }

  __device__ __forceinline__ void start_update(ChunkState<kSlabs>& state, FragmentA& x,
                                               int stage) const {
    auto& sums = reinterpret_cast<float (&)[8 * kSlabs][4]>(state.slabs);
    const uint32_t B = shared_address(memory_.stages[stage].B) & 0x3ffff;  // see tile_descriptor()
    fence_registers(sums);
    fence_registers(x.at);
    Mma::fence();
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      wgmma<T, true>(sums, x.at[k], wgmma_descriptor<kTileBytes>(B, k * kTileBytes / 4), true);
    }
    Mma::commit();
  }

  __device__ __forceinline__ Inputs load(const Job& job, int chunk) const {
    const int stage = job.stage(chunk);
    mbarrier_wait(V::kRotary ? memory_.rotated(stage) : memory_.full(stage), job.phase(chunk));
    const StageWeights& weights = memory_.weights[stage];
    Inputs inputs = {load_fragment<true>(memory_.stages[stage].x, threadIdx.x / 32)};
    const uint2* leaving = reinterpret_cast<const uint2*>(weights.leaving) + threadIdx.x % 4;
#pragma unroll
    for (int j = 0; j < 8; ++j) inputs.leaving[j] = leaving[4 * j];
    inputs.log2_decay = weights.position[kChunkRows - 1];
    return inputs;
  }

  // X^T diag(leaving)
  static __device__ __forceinline__ FragmentA weighted(const Inputs& inputs) {
    FragmentA x;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      x.at[i / 4][i % 4] = PairWeights<T>::apply(inputs.leaving[i / 2], inputs.x.at[i / 4][i % 4]);
    }
    return x;
  }

  __device__ __forceinline__ void copy_state(int consumer, const ChunkState<kSlabs>& state) {
    mbarrier_wait(memory_.state_empty(consumer), (parities_ >> consumer & 1) ^ 1);
    parities_ ^= 1 << consumer;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      store_fragment<Mma>(memory_.consumers[consumer].state[slab], threadIdx.x / 32,
                          to_fragment<T>(state.slabs[slab]));
    }
  }

  __device__ __forceinline__ void announce_state(int consumer) const {
    Mma::fence_shared();
    mbarrier_arrive(memory_.state_full(consumer));
  }

  const typename V::Op& op_;
  const Plan& plan_;
  Memory<V>& memory_;
  int parities_ = 0;  // a bit for each output consumer, which flips with each state sent
};

}  // namespace ssmrt::cuda::pipelined
