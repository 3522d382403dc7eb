// The part of the chunked delta rule that needs no state. A block of four warps takes one chunk of
// one head, and each warp owns 16 of its tokens. Reading q and k bounds the kernel.
#pragma once

#include "cuda/arch/warp_reduce.cuh"
#include "cuda/runtime/sequence_search.cuh"
#include "cuda/scan/delta/chunk.cuh"
#include "cuda/scan/delta/gates.cuh"
#include "cuda/scan/delta/inverse.cuh"
#include "cuda/scan/prefill_or_decode.h"

namespace ssmrt::cuda::delta {

struct SolveMemory {
  char q[kPanels][kTileBytes], k[kPanels][kTileBytes];
  float log2_decays[kChunk];  // since the chunk's start
  float betas[kChunk], q_factors[kChunk], k_factors[kChunk];
};

// By one warp, with two tokens for each lane. Tokens past the end leave the state as it is.
template <class T>
__device__ __forceinline__ void read_gates(SolveMemory& memory, const GatedDeltaRule& op,
                                           int64_t first_token, int tokens, int head) {
  // This forgets everything, as any stronger gate would, and keeps differences of sums accurate.
  constexpr float kLowest = -48;
  const int first = 2 * (threadIdx.x % 32);
  float g[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    float beta = 0;
    if (first + i < tokens) {
      const int64_t token = first_token + first + i;
      g[i] = Gate(op, head, head).log2_decay(to_float(op.g.row<T>(token)[head]));
      if (g[i] < kLowest) g[i] = kLowest;
      beta = beta_of(op, to_float(op.beta.row<T>(token)[head]));
    }
    memory.betas[first + i] = beta;
  }
  const float sum = warp_inclusive_sum(g[0] + g[1]);
  memory.log2_decays[first] = sum - g[1];
  memory.log2_decays[first + 1] = sum;
}

// Writes `scale` times the norm factors of this warp's 16 rows. Their sums of squares are the
// diagonal of one small GEMM.
template <class T>
__device__ __forceinline__ void find_norms(float (&factors)[kChunk], const GatedDeltaRule& op,
                                           const char (&tiles)[kPanels][kTileBytes], float scale) {
  const int warp = threadIdx.x / 32, row = threadIdx.x % 32 / 4;
  float upper[4] = {}, lower[4] = {};
#pragma unroll
  for (const char* tile : tiles) {
    const FragmentA rows = load_fragment(tile, warp);
#pragma unroll
    for (const auto& block : rows.at) {
      mma<T>(upper, block, block[0], block[2]);
      mma<T>(lower, block, block[1], block[3]);
    }
  }
  if (threadIdx.x % 4 != row / 2) return;
  factors[16 * warp + row] = scale * norm_factor(op, row % 2 ? upper[1] : upper[0]);
  factors[16 * warp + row + 8] = scale * norm_factor(op, row % 2 ? lower[3] : lower[2]);
}

__device__ __forceinline__ void store_triangle(Triangle& to, const FragmentA& rows) {
  const int warp = threadIdx.x / 32;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    if (j > warp) break;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      to.blocks[Triangle::index(warp, j)][i][threadIdx.x % 32] = rows.at[j][i];
  }
}

template <class T, class Mma>
__device__ __forceinline__ void solve(SolvedChunk& solved, int parts, const GatedDeltaRule& op,
                                      int64_t first_token, int tokens, int head) {
  auto& memory = *reinterpret_cast<SolveMemory*>(shared_memory());
  load_panels(memory.k, op, op.k, first_token, tokens, head);
  load_panels(memory.q, op, op.q, first_token, tokens, head);
  cp_async_commit();
  if (threadIdx.x < 32) read_gates<T>(memory, op, first_token, tokens, head);
  cp_async_wait();
  Mma::fence_shared();
  __syncthreads();

  find_norms<T>(memory.q_factors, op, memory.q, op.scale);
  find_norms<T>(memory.k_factors, op, memory.k, 1.0f);
  Accumulator kk = {}, qk = {};
  Mma::fence();
#pragma unroll
  for (int p = 0; p < kPanels; ++p) {
    Mma::gemm_lower(kk, memory.k[p], memory.k[p], true);
    Mma::gemm_lower(qk, memory.q[p], memory.k[p], true);
  }
  Mma::commit();
  Mma::template wait<0>(kk);
  Mma::template wait<0>(qk);
  __syncthreads();

  if (const int t = threadIdx.x; t < kChunk) {
    const float own = memory.log2_decays[t], last = memory.log2_decays[kChunk - 1];
    solved.scales.recall[t] = approx_exp2(own) * memory.k_factors[t];
    solved.scales.read[t] = approx_exp2(own) * memory.q_factors[t];
    solved.scales.to_end[t] = approx_exp2(last - own);
    if (t == 0) solved.scales.decay = approx_exp2(last);
  }

  const int first_row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  const auto own_row = [&](int i) { return first_row + 8 * (i / 2); };
  const Columns log2_decays(memory.log2_decays), k_factors(memory.k_factors);
  each_element([&](int j, int i) {
    const int row = own_row(i), column = 8 * j + 2 * (threadIdx.x % 4) + i % 2;
    const float decay = approx_exp2(memory.log2_decays[row] - log2_decays(j, i));
    const float rate = memory.betas[row] * memory.k_factors[row];
    qk.at[j][i] = column <= row ? qk.at[j][i] * memory.q_factors[row] * decay : 0.0f;
    kk.at[j][i] = column < row ? kk.at[j][i] * -rate * k_factors(j, i) * decay : 0.0f;
  });
  store_triangle(solved.M, to_fragment<T>(qk));

  Accumulator X = to_accumulator<__half>(invert<Mma>(to_fragment<__half>(kk), memory.q[0]));
  const Columns betas(memory.betas);
  each_element([&](int j, int i) { X.at[j][i] *= memory.k_factors[own_row(i)] * betas(j, i); });
  const FragmentA rounded = to_fragment<T>(X);
  store_triangle(solved.T[0], rounded);
  if (parts == 1) return;
  const Accumulator kept = to_accumulator<T>(rounded);
  each_element([&](int j, int i) { X.at[j][i] -= kept.at[j][i]; });
  store_triangle(solved.T[1], to_fragment<T>(X));
}

__device__ __forceinline__ void copy_initial_state(float* states, const GatedDeltaRule& op,
                                                   int64_t sequence, int head) {
  const float* before = op.state.before(op.sequences, sequence);
  const int64_t size = op.value_dim * op.key_dim;
  float* to = states + sequence * op.state.row_size;
#pragma unroll 8
  for (int64_t at = head * size + 4 * threadIdx.x; before && at < (head + 1) * size; at += 512) {
    Vector<float, 4>::load(before + at).store(to + at);
  }
}

// There is a block for each entry of `plan.solved`.
template <class T, bool kWgmma>
__global__ void __launch_bounds__(128, 4)
    delta_solve(const __grid_constant__ GatedDeltaRule op, const ChunkedPlan plan) {
  if constexpr (!kWgmma || kCompilingForSm90) {
    const Sequences& sequences = op.sequences;
    const unsigned heads = op.heads, chunk = blockIdx.x / heads;
    const int64_t b =
        last_starting_by(sequences, chunk, [&](int64_t b) { return first_chunk(sequences, b); });
    const int64_t length = sequences.length(b), done = (chunk - first_chunk(sequences, b)) * kChunk;
    // The shuffle proves to ptxas that the lanes agree. Without that, it would serialise wgmma.
    const int tokens = __shfl_sync(
        kFullMask,
        length < kShortestPrefill ? 0 : static_cast<int>(min(length - done, int64_t{kChunk})), 0);
    if (tokens <= 0) return;
    solve<T, TileMma<T, kWgmma>>(plan.solved[blockIdx.x], plan.parts, op, sequences.begin(b) + done,
                                 tokens, blockIdx.x % heads);
    if (plan.initial_states && done == 0) {
      copy_initial_state(plan.initial_states, op, b, blockIdx.x % heads);
    }
  }
}

}  // namespace ssmrt::cuda::delta
