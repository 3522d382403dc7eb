// The general GEMM on unquantised weights: any type, size and alignment, on CUDA cores, four rows
// of x at a time. Memory bandwidth bounds it.
//
// A warp reads two rows of weights: two features, or one and its gate. The block takes x through
// shared memory in chunks of one vector for each thread, while the next chunk's weights are in
// flight. Every block computes the norm for itself, which is cheap because its divisor can be
// applied to the finished sums.
#include "cuda/arch/pdl.cuh"
#include "cuda/arch/warp_reduce.cuh"
#include "cuda/gemm/kernels.h"
#include "cuda/gemm/prologue_epilogue.cuh"

namespace ssmrt::cuda {
namespace {

constexpr int kWarps = 4, kThreads = 32 * kWarps, kTokens = 4;

template <class T, int kCount>
struct ChunkOfWeights {
  Elements<T, kCount> vectors[2][kWarps];

  // This lane's vectors of the chunk that starts at `first`; zeros past the end.
  __device__ __forceinline__ void load(const T* const (&rows)[2], int64_t first, int64_t inputs) {
#pragma unroll
    for (int i = 0; i < 2 * kWarps; ++i) {
      const int64_t at = first + (i / 2 * 32 + threadIdx.x % 32) * kCount;
      vectors[i % 2][i / 2] = at < inputs
                                  ? *reinterpret_cast<const Elements<T, kCount>*>(rows[i % 2] + at)
                                  : Elements<T, kCount>{};
    }
  }
};

template <class T, int kCount>
__device__ __forceinline__ void add_chunk(float (&sums)[kTokens][2],
                                          const ChunkOfWeights<T, kCount>& weights,
                                          const float (&staged)[kTokens][kCount][kThreads],
                                          int tokens) {
#pragma unroll
  for (int v = 0; v < kWarps; ++v) {
    float first[kCount], second[kCount];
    upcast(weights.vectors[0][v], first);
    upcast(weights.vectors[1][v], second);
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
      if (token >= tokens) break;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const float input = staged[token][i][32 * v + threadIdx.x % 32];
        sums[token][0] = fmaf(input, first[i], sums[token][0]);
        sums[token][1] = fmaf(input, second[i], sums[token][1]);
      }
    }
  }
}

template <class T, class W, int kCount>
__global__ void __launch_bounds__(kThreads)
    gemv_generic(const __grid_constant__ Gemm gemm, unsigned blocks_across) {
  __shared__ float staged[kTokens][kCount][kThreads], warp_squares[kTokens][kWarps];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int64_t across = blockIdx.x % blocks_across,
                first_token = blockIdx.x / blocks_across * int64_t{kTokens};
  const int tokens = gemm.m - first_token < kTokens ? gemm.m - first_token : kTokens;
  const bool is_gated = gemm.second.weight;
  const int64_t feature = (across * kWarps + warp) * (is_gated ? 1 : 2);
  // Features past the end read the last row instead, and are never stored.
  const auto row_of = [&](const Projection& projection, int64_t wanted) {
    return static_cast<const W*>(projection.weight) +
           (wanted < gemm.n ? wanted : gemm.n - 1) * gemm.k;
  };
  const W* const rows[2] = {
      row_of(gemm.projection, feature),
      is_gated ? row_of(gemm.second, feature) : row_of(gemm.projection, feature + 1)};

  float sums[kTokens][2] = {}, squares[kTokens] = {};
  ChunkOfWeights<W, kCount> next;
  pdl_launch_dependents();
  next.load(rows, 0, gemm.k);
  pdl_wait();
  for (int64_t first = 0; first < gemm.k; first += kThreads * kCount) {
    const ChunkOfWeights<W, kCount> weights = next;
    next.load(rows, first + kThreads * kCount, gemm.k);
    const int64_t at = first + threadIdx.x * kCount;
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
      if (token >= tokens) break;
      float values[kCount] = {};
      if (at < gemm.k) {
        PrologueInput<T, kCount> input;
        input.load(gemm, first_token + token, at);
        squares[token] += input.use(gemm, first_token + token, at, across == 0, values);
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) staged[token][i][threadIdx.x] = values[i];
    }
    __syncthreads();
    add_chunk(sums, weights, staged, tokens);
    __syncthreads();
  }

  // Lane 2t finishes token t's first feature, and lane 2t + 1 its second.
  float products[2] = {};
#pragma unroll
  for (int token = 0; token < kTokens; ++token) {
    if (token >= tokens) break;
    const float first = warp_sum(sums[token][0]), second = warp_sum(sums[token][1]);
    if (lane / 2 == token) products[0] = lane % 2 ? second : first, products[1] = second;
    const float share = warp_sum(squares[token]);
    if (lane == 0) warp_squares[token][warp] = share;
  }
  __syncthreads();
  if (lane / 2 >= tokens || (is_gated && lane % 2) || feature + lane % 2 >= gemm.n) return;
  float all_squares = 0;
#pragma unroll
  for (int other = 0; other < kWarps; ++other) all_squares += warp_squares[lane / 2][other];
  const float factor = norm_factor(gemm, all_squares);
  const int64_t own_token = first_token + lane / 2, own_feature = feature + lane % 2;
  OutputElement<T> output;
  output.load_biases(gemm, own_feature);
  output.load_other(gemm, own_token, own_feature);
  output.store(gemm, own_token, own_feature, products[0] * factor, products[1] * factor);
}

}  // namespace

Fused run_gemv_generic(const Gemm& gemm, const Context& context) {
  const int64_t across = ceil_div(gemm.n, gemm.second.weight ? kWarps : 2 * kWarps);
  const auto run = [&](auto type, auto weight_type) {
    using T = decltype(type);
    using W = decltype(weight_type);
    // gemv takes aligned problems of mixed types, so they need no vectorised version here.
    constexpr int kCount = std::is_same_v<T, W> ? 16 / sizeof(T) : 1;
    const InputNorm& norm = gemm.norm;
    const bool is_vectorized = gemm.k % kCount == 0 && rows_start_at(kCount, gemm.x) &&
                               rows_start_at(kCount, norm.gate) &&
                               aligned(16, gemm.projection.weight, gemm.second.weight, norm.weight,
                                       norm.residual, norm.sum);
    launch_pdl(is_vectorized ? gemv_generic<T, W, kCount> : gemv_generic<T, W, 1>,
               across * ceil_div(gemm.m, kTokens), kThreads, 0, context, gemm,
               static_cast<unsigned>(across));
  };
  with_type(gemm.weight_type(), [&](auto weight_type) {
    gemm.x.type == DType::kFloat32 ? run(float{}, weight_type) : run(weight_type, weight_type);
  });
  return {};
}

}  // namespace ssmrt::cuda
