// The warpgroup that carries the state along the sequence. This is the scan's only serial chain:
//
//   S <- decay S + X^T diag(leaving) B
//
// S (channels x d_state) stays in fp32 accumulators. Before each chunk, a 16-bit copy goes to the
// writer of that chunk. It must be the block's first warpgroup.
#pragma once

#include "cuda/scan/pipelined_sm90/job.cuh"

namespace ssmrt::cuda::pipeline {

template <class V>
class Carrier {
 public:
  __device__ __forceinline__ Carrier(const typename V::Op& op, const Plan& plan)
      : op_(op), plan_(plan), memory_(Memory<V>::shared()) {}

  __device__ __forceinline__ void run(const Job& job) {
    ChunkState<kSlabs> state;
    if (job.piece <= 1 && job.chunks > 0) {
      if (const float* row = op_.state.before(op_.sequences, job.sequence)) {
        as_stored(op_.state.in, row, [&](auto* from) { state.load(op_, job.work, from); });
      }
      if constexpr (V::kRotates) state.template settle<T>(op_, job.work, job.sequence);
    }
    if constexpr (!V::kRotates) {
      if (plan_.pieces.value() > 1 && !leaves_record(job)) {
        named_barrier_arrive(kRecordLeft, kRecordThreads);
      }
      if (job.chunks == 0 && job.piece > 0)
        mbarrier_wait_cluster(memory_.recorded(), job.round % 2);
    }
    if (job.chunks == 0) return;
    advance(job, state);
    if (job.ends_sequence()) {
      as_stored(op_.state.out, op_.state.after(op_.sequences, job.sequence),
                [&](auto* to) { state.store(op_, job.work, to); });
    }
  }

 private:
  using T = typename V::T;
  using Mma = typename V::Mma;

  // Calls visit() with the row's address in the type that the pool really holds.
  template <class Float, class Visit>
  __device__ __forceinline__ void as_stored(Float* pool, Float* row, Visit visit) const {
    using Narrow = std::conditional_t<std::is_const_v<Float>, const __nv_bfloat16, __nv_bfloat16>;
    if (V::kRotates || __builtin_expect(plan_.stored == DType::kFloat32, 1)) return visit(row);
    visit(reinterpret_cast<Narrow*>(pool) + (row - pool));
  }

  static __device__ __forceinline__ bool leaves_record(const Job& job) {
    return job.lead > 0 && !job.ends_sequence();
  }

  // `decay` is that of this block's lead.
  __device__ __forceinline__ void add_records(const Job& job, float decay,
                                              ChunkState<kSlabs>& state) const {
    mbarrier_wait_cluster(memory_.recorded(), job.round % 2);
#pragma unroll 1
    for (int back = 1; back < job.piece; ++back) {
      const StateRecord<kSlabs>& record = plan_.records[blockIdx.x - back];
      const float earlier = record.decay;
      state.add(record, decay);
      decay *= earlier;
    }
  }

  // What a chunk adds to the state, as loaded.
  struct Inputs {
    FragmentA x;
    uint2 leaving[8];
    float log2_decay;
  };

  // Shared memory is busy and slow, so Mamba-2 loads the next inputs while a product runs. In
  // Mamba-3 that would hold back the state until they are rotated.
  __device__ __forceinline__ void advance(const Job& job, ChunkState<kSlabs>& state) {
    const int begin = V::kRotates ? 0 : -job.lead, end = job.chunks;
    const int recorded_at = leaves_record(job) ? begin + job.spacing : end;
    float log2_decay = 0;
    Inputs inputs;
    if (!V::kRotates) inputs = load(job, begin);
#pragma unroll 1
    for (int chunk = begin; chunk < end; ++chunk) {
      if constexpr (!V::kRotates) {
        if (chunk == recorded_at) {
          state.record(plan_.records[blockIdx.x], approx_exp2(log2_decay));
          named_barrier_arrive(kRecordLeft, kRecordThreads);
        }
        if (chunk == 0 && begin < 0) {
          add_records(job, approx_exp2(log2_decay), state);
          inputs = load(job, 0);  // again, so that the records have had their registers
        }
      }
      const int stage = job.stage(chunk), writer = job.writer(chunk);
      if (chunk >= 0) copy_state(writer, state);
      if constexpr (V::kRotates) {
        announce_state(writer);
        inputs = load(job, chunk);
      }
      FragmentA x = weighted(inputs);
      log2_decay += inputs.log2_decay;
      state.scale(approx_exp2(inputs.log2_decay));
      start_update(state, x, stage);
      if constexpr (!V::kRotates) {
        if (chunk >= 0) announce_state(writer);
        if (chunk + 1 < end) inputs = load(job, chunk + 1);
      }
      wgmma_wait<0>();
      for (Accumulator& slab : state.slabs) fence_registers(slab.at);
      if (chunk < 0) {
        mbarrier_arrive(memory_.used(stage), 2);  // the lead has no writer
      } else {
        mbarrier_arrive(memory_.used(stage));
      }
    }
  }

  __device__ __forceinline__ void start_update(ChunkState<kSlabs>& state, FragmentA& x,
                                               int stage) const {
    auto& sums = reinterpret_cast<float (&)[8 * kSlabs][4]>(state.slabs);
    const uint32_t B = shared_address(memory_.stages[stage].B) & 0x3ffff;  // without the block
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
    mbarrier_wait(V::kRotates ? memory_.rotated(stage) : memory_.fed(stage), job.phase(chunk));
    const Weights& weights = memory_.weights[stage];
    Inputs inputs = {load_transposed(memory_.stages[stage].x)};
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

  __device__ __forceinline__ void copy_state(int writer, const ChunkState<kSlabs>& state) {
    mbarrier_wait(memory_.state_used(writer), (given_ >> writer & 1) ^ 1);
    given_ ^= 1 << writer;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const FragmentA narrow = to_fragment<T>(state.slabs[slab]);
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        Mma::template store<false>(memory_.writers[writer].state[slab], threadIdx.x / 32, k,
                                   narrow.at[k]);
      }
    }
  }

  __device__ __forceinline__ void announce_state(int writer) const {
    Mma::fence_shared();
    mbarrier_arrive(memory_.state_given(writer));
  }

  const typename V::Op& op_;
  const Plan& plan_;
  Memory<V>& memory_;
  int given_ = 0;  // for each writer, the parity of the states that it has been given
};

}  // namespace ssmrt::cuda::pipeline
