// The warpgroup that carries the state along the sequence. This is the scan's only serial chain:
//
//   S <- decay S + X^T diag(leaving) B
//
// S (channels x d_state) stays in fp32 accumulators. Before each chunk, a 16-bit copy goes to the
// writer of that chunk. It must be the block's first warpgroup.
#pragma once

#include "cuda/pipeline/job.cuh"

namespace ssmrt::cuda::pipeline {

template <class V>
class Carrier {
 public:
  __device__ __forceinline__ Carrier(const typename V::Op& op, const Plan& plan)
      : op_(op), plan_(plan), memory_(Memory<V>::shared()) {}

  __device__ __forceinline__ void run(const Job& job) {
    ChunkState<kSlabs> state;
    if (job.piece <= 1 && job.chunks > 0) {
      state.load(op_, job.work, op_.state.before(op_.sequences, job.sequence));
      if constexpr (V::kRotates) state.template settle<T>(op_, job.work, job.sequence);
    }
    if constexpr (!V::kRotates) {
      if (plan_.pieces.value() > 1) catch_up(job, state);
    }
    if (job.chunks == 0) return;
    TRACE(0, 10) // EXP
    advance<true>(job, 0, job.chunks, state);
    if (job.ends_sequence()) {
      state.store(op_, job.work, op_.state.after(op_.sequences, job.sequence));
    }
  }

 private:
  using T = typename V::T;
  using Products = typename V::Products;

  // Finds the state that enters this block's piece. Each block scans the piece before its own, from
  // zero unless that is the first, and adds what the earlier blocks found. The barrier also keeps
  // the last block from overwriting the initial state before the first two have read it.
  __device__ __forceinline__ void catch_up(const Job& job, ChunkState<kSlabs>& state) {
    StateRecord<kSlabs>* own = plan_.records + (job.number % 2 * gridDim.x + blockIdx.x);
    float weight = 0;
    if (job.lead > 0) {
      weight = approx_exp2(advance<false>(job, -job.lead, 0, state));
      if (!job.ends_sequence()) state.record(*own, weight);
    }
    TRACE(0, 7) // EXP
    arrive_in_cluster<true>();
    TRACE(0, 8) // EXP
    wait_for_cluster();
    TRACE(0, 9) // EXP
    for (int back = 1; back < job.piece && job.lead > 0; ++back) {
      const float decay = own[-back].decay;
      state.add(own[-back], weight);
      weight *= decay;
    }
  }

  // Takes the state through at least one chunk, and returns log2 of its decay.
  template <bool kGives>
  __device__ __forceinline__ float advance(const Job& job, int begin, int end,
                                           ChunkState<kSlabs>& state) {
    float log2_decay = 0;
    if constexpr (kGives) give(job.writer(begin), state);
    TileOperand x = weighted_x(job, begin);
#pragma unroll 1
    for (int chunk = begin; chunk < end; ++chunk) {
      const int stage = job.stage(chunk);
      log2_decay += memory_.weights[stage].position[kChunkRows - 1];
      state.scale(memory_.weights[stage].entering[kChunkRows - 1]);
#pragma unroll
      for (TileSums& slab : state.slabs) Products::template wait<0>(slab);
      TRACE(chunk, 0) // EXP
      Products::begin();
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        Products::template multiply<Right::kPlain>(state.slabs[slab], x,
                                                   memory_.stages[stage].B[slab], true);
      }
      Products::commit();
      TRACE(chunk, 1) // EXP
#ifdef OVERLAP // EXP
      const TileOperand next = weighted_x(job, min(chunk + 1, end - 1)); // EXP
#endif // EXP
#pragma unroll
      for (TileSums& slab : state.slabs) Products::template wait<0>(slab);
      arrive_as_warp(memory_.used(stage));
      TRACE(chunk, 2) // EXP
      if (chunk + 1 == end) break;
      if constexpr (kGives) give(job.writer(chunk + 1), state);
      TRACE(chunk, 4) // EXP
#ifdef OVERLAP // EXP
#pragma unroll // EXP
      for (int i = 0; i < 16; ++i) x.at[i / 4][i % 4] = next.at[i / 4][i % 4] ^ plan_.sequences.records; // EXP
#else // EXP
      x = weighted_x(job, chunk + 1);
#endif // EXP
    }
    return log2_decay;
  }

  __device__ __forceinline__ TileOperand weighted_x(const Job& job, int chunk) {
    const int stage = job.stage(chunk);
    wait_phase(V::kRotates ? memory_.rotated(stage) : memory_.fed(stage), job.phase(chunk));
    TRACE(chunk - 1, 5) // EXP
    return weigh_columns<T>(load_transposed(memory_.stages[stage].x),
                            memory_.weights[stage].leaving);
  }

  __device__ __forceinline__ void give(int writer, const ChunkState<kSlabs>& state) {
    wait_phase(memory_.state_used(writer), (given_ >> writer & 1) ^ 1);
    given_ ^= 1 << writer;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const TileOperand narrow = to_operand<T>(state.slabs[slab]);
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        Products::template store<false>(memory_.writers[writer].state[slab], threadIdx.x / 32, k,
                                        narrow.at[k]);
      }
    }
    Products::publish();
    arrive_as_warp(memory_.state_given(writer));
  }

  const typename V::Op& op_;
  const Plan& plan_;
  Memory<V>& memory_;
  int given_ = 0;  // for each writer, the parity of the states that it has been given
};

}  // namespace ssmrt::cuda::pipeline
