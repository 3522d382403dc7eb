// The warpgroup that carries the state along the sequence. This is the scan's only serial chain:
//
//   S <- decay S + X^T diag(leaving) B
//
// S (channels x d_state) stays in fp32 accumulators. Before each chunk, a 16-bit copy goes to the
// writer of that chunk. It must be the block's first warpgroup.
#pragma once

#include "cuda/attention/hopper_instructions.cuh"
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
    // One loop for the lead and the chunks proper: a short scan waits for every new instruction.
    float log2_decay = 0;
#pragma unroll 1
    for (int begin = -job.lead;; begin = 0) {
      if constexpr (!V::kRotates) {
        if (begin == 0 && plan_.pieces.value() > 1) exchange(job, approx_exp2(log2_decay), state);
      }
      if (job.chunks == 0) return;
      TRACE(begin, 10) // EXP
      log2_decay = advance(job, begin, begin < 0 ? 0 : job.chunks, state);
      if (begin == 0) break;
    }
    if (job.ends_sequence()) {
      state.store(op_, job.work, op_.state.after(op_.sequences, job.sequence));
    }
  }

 private:
  using T = typename V::T;
  using Products = typename V::Products;

  // Completes the state that enters this block's piece. Each block has scanned the piece before its
  // own, from zero unless that is the first, and adds what the earlier blocks found. The barrier
  // also keeps the last block from overwriting the initial state before the first two have read it.
  __device__ __forceinline__ void exchange(const Job& job, float decay, ChunkState<kSlabs>& state) {
    StateRecord<kSlabs>* own = plan_.records + (job.round % 2 * gridDim.x + blockIdx.x);
    if (job.lead > 0 && !job.ends_sequence()) {
      state.record(*own, decay);
      TRACE(0, 7) // EXP
      arrive_in_cluster<true>();
    } else if (job.piece <= 1) {
      arrive_in_cluster<true>();
    } else {
      TRACE(0, 7) // EXP
      arrive_in_cluster<false>();
    }
    TRACE(0, 8) // EXP
    wait_for_cluster();
    TRACE(0, 9) // EXP
#pragma unroll 1
    for (int back = 1; back < job.piece && job.lead > 0; ++back) {
      const float earlier = own[-back].decay;
      state.add(own[-back], decay);
      decay *= earlier;
    }
  }

  // Takes the state through at least one chunk, and returns log2 of its decay. Mamba-2 prepares the
  // next x while a product runs. In Mamba-3 that would hold back the state until it is rotated.
  __device__ __forceinline__ float advance(const Job& job, int begin, int end,
                                           ChunkState<kSlabs>& state) {
    float log2_decay = 0;
    const auto step = [&](int chunk, TileOperand& x, TileOperand& next) {
      const int stage = job.stage(chunk);
      if (chunk >= 0) give(job.writer(chunk), state);
      TRACE(chunk, 0) // EXP
      if (V::kRotates) x = weighted_x(job, chunk);
      log2_decay += memory_.weights[stage].position[kChunkRows - 1];
      state.scale(memory_.weights[stage].entering[kChunkRows - 1]);
      TRACE(chunk, 1) // EXP
      start_update(state, x, stage);
      TRACE(chunk, 2) // EXP
      if (!V::kRotates && chunk + 1 < end) next = weighted_x(job, chunk + 1);
      TRACE(chunk, 3) // EXP
      attention::wait_products<0>();
      for (TileSums& slab : state.slabs) attention::pin(slab.at);
      arrive_as_warp(memory_.used(stage));
      TRACE(chunk, 4) // EXP
    };
    TileOperand even, odd;
    if (!V::kRotates) even = weighted_x(job, begin);
#pragma unroll 1
    for (int chunk = begin; chunk < end; ++chunk) {
      step(chunk, even, odd);
      if (!V::kRotates && ++chunk < end) step(chunk, odd, even);
    }
    return log2_decay;
  }

  __device__ __forceinline__ void start_update(ChunkState<kSlabs>& state, TileOperand& x,
                                               int stage) const {
    auto& sums = reinterpret_cast<float(&)[8 * kSlabs][4]>(state.slabs);
    const uint32_t B = shared_address(memory_.stages[stage].B) & 0x3ffff;  // without the block
    attention::pin(sums);
    attention::pin(x.at);
    Products::begin();
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      attention::start_product<T, true, kTileBytes>(sums, x.at[k], B, k * kTileBytes / 4, true);
    }
    Products::commit();
  }

  // bf16 takes two instructions for a pair instead of five. fp16 has not the range for that.
  __device__ __forceinline__ TileOperand weighted_x(const Job& job, int chunk) {
    const int stage = job.stage(chunk);
    wait_phase(V::kRotates ? memory_.rotated(stage) : memory_.fed(stage), job.phase(chunk));
    TRACE(chunk, 5) // EXP
    const Weights& weights = memory_.weights[stage];
    TileOperand x = load_transposed(memory_.stages[stage].x);
    if constexpr (kIsHalf<T>) {
      return weigh_columns<T>(x, weights.leaving);
    } else {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const uint2 parts = weights.leaving_parts[i / 2 * 4 + threadIdx.x % 4];
        auto& pair = reinterpret_cast<__nv_bfloat162&>(x.at[i / 4][i % 4]);
        pair = __hfma2(pair, reinterpret_cast<const __nv_bfloat162&>(parts.x),
                       __hmul2_rn(pair, reinterpret_cast<const __nv_bfloat162&>(parts.y)));
      }
      return x;
    }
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
