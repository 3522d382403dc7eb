// The GEMMs of one chunk of the chunked scan, in fp16 or bf16.
//
// The state S (64 channels x d_state) stays in the four warps' accumulators. Everything is
// transposed, so that S is an A operand and never leaves the registers. The weights are those of
// ChunkWeights, and L is the causal mask of the decays and weights between two rows:
//
//   M    = (C B^T) . L
//   Y^T  = (S C^T) diag(entering) + X^T M^T + D X^T
//   S   <- decay S + X^T diag(leaving) B
#pragma once

#include "cuda/scan/chunked_sm80/state.cuh"

namespace ssmrt::cuda {

template <class Op, class T, int kSlabs, bool kWgmma>
class ChunkGemms {
 public:
  ChunkState<kSlabs> state;

  // `mix` is a tile for M.
  __device__ __forceinline__ ChunkGemms(const Op& op, const ChunkWork& work, char* mix)
      : op_(op), work_(work), mix_(mix) {
    load_factors();
    for (int across = threadIdx.x / 32 + 1; across < 4; ++across) {
      Mma::template store<false>(mix, threadIdx.x / 32, across, {0, 0, 0, 0});
    }
  }

  // Replaces the chunk's x by its output, and advances the state. meanwhile() runs during the
  // state's GEMM. loads() runs after the last fence, which would otherwise wait for them.
  template <class Meanwhile, class Loads>
  __device__ __forceinline__ void scan(ChunkTiles<kSlabs>& tiles, const ChunkWeights& weights,
                                       Meanwhile meanwhile, Loads loads) {
    tiles_ = &tiles;
    weights_ = &weights;
    // Only up to a state of 128 are there registers for two GEMMs in flight.
    constexpr bool kOverlapped = kSlabs <= 2;
    Accumulator scores, y;
    wait_for_state();  // already complete, but without this ptxas serialises every wgmma
    Mma::fence();
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      Mma::gemm_lower(scores, tiles_->C[slab], tiles_->B[slab], slab > 0);
    }
    Mma::commit();
    if constexpr (!kOverlapped) {
      Mma::template wait<0>(scores);
      store_mix(scores);
    }
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const FragmentA entering = to_fragment<T>(state.slabs[slab]);
      Mma::fence();
      Mma::template gemm<OperandB::kTransposed>(y, entering, tiles_->C[slab], slab > 0);
      if (!kOverlapped || slab + 1 == kSlabs) Mma::commit();
      if constexpr (!kOverlapped) Mma::template wait<0>(y);
    }
    decay_state();
    if constexpr (kOverlapped) {
      // This waits for nothing. It pins the decay above to here, where the warp would be idle.
#pragma unroll
      for (Accumulator& slab : state.slabs) Mma::template wait<3>(slab);
      Mma::template wait<1>(scores);
      store_mix(scores);
    }
    const FragmentA x = load_x();
    add_to_state(x);
    meanwhile();
    Mma::template wait<1>(y);
    decay_and_skip(y, x);
    Mma::fence_shared();
    loads();
    named_barrier_sync(1, kChunkThreads);

    Mma::fence();
    Mma::template gemm<OperandB::kLowerTransposed>(y, x, mix_, true);
    Mma::commit();
    wait_for_state();
    Mma::template wait<0>(y);
    const FragmentA output = to_fragment<T>(y);
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      Mma::template store<true>(tiles_->x, k, threadIdx.x / 32, output.at[k]);
    }
  }

  // Only advances the state.
  template <class Meanwhile>
  __device__ __forceinline__ void advance(ChunkTiles<kSlabs>& tiles, const ChunkWeights& weights,
                                          Meanwhile meanwhile) {
    tiles_ = &tiles;
    weights_ = &weights;
    decay_state();
    add_to_state(load_x());
    meanwhile();
    wait_for_state();
  }

 private:
  using Mma = TileMma<T, kWgmma>;

  __device__ __forceinline__ void load_factors() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int p = min(work_.channel + state.channel(half), static_cast<int>(op_.head_dim) - 1);
      skip_[half] = Recurrence<Op>::skip(op_, work_.head, p);
      if constexpr (Recurrence<Op>::kMimo) {
#pragma unroll
        for (int e = 0; e < 2; ++e) {
          const int rank = (2 * threadIdx.x + e) & ((1 << rank_shift_of(op_)) - 1);
          mimo_x_[half][e] =
              rank < op_.rank ? mimo_factor(op_, op_.mimo_x, work_.head, rank, p) : 0;
        }
      }
    }
  }

  __device__ __forceinline__ FragmentA load_x() {
    FragmentA x = load_fragment<true>(tiles_->x, threadIdx.x / 32);
    if constexpr (Recurrence<Op>::kMimo) {
      if (op_.mimo_x) {
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const float2 pair = unpack<T>(x.at[i / 4][i % 4]);
          x.at[i / 4][i % 4] = pack<T>(pair.x * mimo_x_[i % 2][0], pair.y * mimo_x_[i % 2][1]);
        }
      }
    }
    return x;
  }

  __device__ __forceinline__ void decay_state() { state.scale(weights_->entering[kChunkRows - 1]); }

  __device__ __forceinline__ void add_to_state(const FragmentA& x) {
    const FragmentA weighted = weigh_columns<T>(x, weights_->leaving);
    Mma::fence();
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      Mma::template gemm<OperandB::kPlain>(state.slabs[slab], weighted, tiles_->B[slab], true);
    }
    Mma::commit();
  }

  __device__ __forceinline__ void wait_for_state() {
#pragma unroll
    for (Accumulator& slab : state.slabs) Mma::template wait<0>(slab);
  }

  // This warp's 16 rows of M, up to the diagonal. The rest stays zero.
  __device__ __forceinline__ void store_mix(const Accumulator& scores) {
    const int warp = threadIdx.x / 32, shift = rank_shift_of(op_);
    const float position[2] = {weights_->position[state.channel(0)],
                               weights_->position[state.channel(1)]};
    const auto store_block = [&](int across, bool diagonal) {
      uint32_t block[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int j = 2 * across + i / 2, half = i % 2;
        const float2 from = column_weights(weights_->position, j),
                     later = column_weights(weights_->later, j);
        float2 by = make_float2(approx_exp2(position[half] - from.x) * later.x,
                                approx_exp2(position[half] - from.y) * later.y);
        if (diagonal) by = diagonal_weights<Op>(*weights_, shift, position[half], across, i);
        block[i] = pack<T>(scores.at[j][2 * half] * by.x, scores.at[j][2 * half + 1] * by.y);
      }
      Mma::template store<false>(mix_, warp, across, block);
    };
#pragma unroll
    for (int across = 0; across < 4; ++across) {
      if (across < 3 && across < warp) {
        store_block(across, false);
      } else if (across == warp) {
        store_block(across, true);
      }
    }
  }

  __device__ __forceinline__ void decay_and_skip(Accumulator& y, const FragmentA& x) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float2 pair = unpack<T>(x.at[i / 4][i % 4]),
                   by = column_weights(weights_->entering, i / 2);
      float* sums = &y.at[i / 2][2 * (i % 2)];
      sums[0] = fmaf(sums[0], by.x, skip_[i % 2] * pair.x);
      sums[1] = fmaf(sums[1], by.y, skip_[i % 2] * pair.y);
    }
  }

  const Op& op_;
  const ChunkWork& work_;
  char* mix_;
  ChunkTiles<kSlabs>* tiles_;
  const ChunkWeights* weights_;
  float skip_[2], mimo_x_[2][2];
};

}  // namespace ssmrt::cuda
