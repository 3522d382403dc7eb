// An experts' layer as one matrix-vector product for each choice: the general kernel, and the
// fastest while few tokens share an expert. A warp streams two rows of weights, so memory bounds
// it.
#pragma once

#include "cuda/moe/layer.cuh"

namespace ssmrt::cuda::linear {

inline constexpr int kVectorWarps = 4;

// Adds this lane's share of the products of `input` with two rows, kCount elements at a time.
template <int kCount, int kInFlight, class T>
__device__ __forceinline__ void add_dots(float (&sums)[2], const T* input, const T* first,
                                         const T* second, int64_t depth) {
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
template <class T>
__global__ void __launch_bounds__(32 * kVectorWarps)
    multiply_vectors(const Layer layer, bool whole_pieces) {
  const int choice = blockIdx.x, expert = layer.routes.experts[choice];
  const T* input = layer.input<T>(choice);
  T* outputs = static_cast<T*>(layer.outputs) + choice * layer.width;
  const int step = layer.gated ? 1 : 2;
  for (int64_t output = (blockIdx.y * kVectorWarps + threadIdx.x / 32) * step; output < layer.width;
       output += gridDim.y * kVectorWarps * step) {
    const T* first = layer.weight_row<T>(expert, output, false);
    const T* second = layer.weight_row<T>(expert, output + step - 1, layer.gated);
    float sums[2] = {};
    if (whole_pieces) {
      add_dots<16 / sizeof(T), 4>(sums, input, first, second, layer.depth);
    } else {
      add_dots<1, 1>(sums, input, first, second, layer.depth);
    }
    const float other = warp_sum(sums[1]);
    float results[2] = {warp_sum(sums[0]), other};
    if (threadIdx.x % 32) continue;
    activate(layer.activation, results);
    const float factor = layer.factor(choice);
    outputs[output] = from_float<T>(results[0] * (layer.gated ? other : factor));
    if (!layer.gated && output + 1 < layer.width) {
      outputs[output + 1] = from_float<T>(results[1] * factor);
    }
  }
}

}  // namespace ssmrt::cuda::linear
