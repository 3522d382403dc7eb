// An expert layer as one GEMV for each choice (a token and one of its experts). It is the general
// kernel, and the fastest while few tokens share an expert. A warp reads two rows of weights.
// Memory bandwidth bounds it.
#pragma once

#include "cuda/arch/pdl.cuh"
#include "cuda/gemm/grouped.cuh"

namespace ssmrt::cuda {

inline constexpr int kVectorWarps = 4;

// Adds this lane's share of the products of `input` with two rows, kCount elements at a time.
template <int kCount, int kInFlight, class T, class W>
__device__ __forceinline__ void add_dots(float (&sums)[2], const T* input, const W* first,
                                         const W* second, int64_t depth) {
#pragma unroll kInFlight
  for (int64_t at = threadIdx.x % 32 * kCount; at < depth; at += 32 * kCount) {
    float x[kCount], a[kCount], b[kCount];
    load_floats(input + at, x);
    load_floats(first + at, a);
    load_floats(second + at, b);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      sums[0] = fmaf(x[i], a[i], sums[0]);
      sums[1] = fmaf(x[i], b[i], sums[1]);
    }
  }
}

// blockIdx.x is the choice, so that choices of the same expert read a row at about the same time.
template <class T, class W>
__global__ void __launch_bounds__(32 * kVectorWarps)
    moe_gather_gemv(const GroupedGemm gemm, bool is_vectorized) {
  pdl_launch_dependents();
  pdl_wait();
  const int choice = blockIdx.x, expert = gemm.row_experts[choice];
  const T* input = gemm.input<T>(choice);
  T* outputs = static_cast<T*>(gemm.outputs) + choice * gemm.n;
  const int step = gemm.gated ? 1 : 2;
  for (int64_t output = (blockIdx.y * kVectorWarps + threadIdx.x / 32) * step; output < gemm.n;
       output += gridDim.y * kVectorWarps * step) {
    const W* first = gemm.weight_row<W>(expert, output, false);
    const W* second = gemm.weight_row<W>(expert, output + step - 1, gemm.gated);
    float sums[2] = {};
    if (is_vectorized) {
      add_dots<16 / sizeof(W), 4>(sums, input, first, second, gemm.k);
    } else {
      add_dots<1, 1>(sums, input, first, second, gemm.k);
    }
    const float other = warp_sum(sums[1]);
    float results[2] = {warp_sum(sums[0]), other};
    if (threadIdx.x % 32) continue;
    activate(gemm.activation, results);
    outputs[output] = from_float<T>(results[0] * (gemm.gated ? other : 1.0f));
    if (!gemm.gated && output + 1 < gemm.n) {
      outputs[output + 1] = from_float<T>(results[1]);
    }
  }
}

}  // namespace ssmrt::cuda
