// A grouped GEMM: each row of the output takes the matrix of the expert that was chosen for it. A
// plain layer is the case of one expert.
#pragma once

#include "core/quantized_matrix.h"
#include "cuda/arch/activation.cuh"
#include "cuda/arch/fast_divmod.cuh"
#include "cuda/arch/warp_reduce.cuh"
#include "cuda/runtime/context.h"

namespace ssmrt::cuda {

// A choice is one of a token's top_k experts, and is numbered token * top_k + its rank. In a plain
// layer all of this is null, and a choice is a token.
struct Routes {
  int32_t* experts;  // of each choice
  float* weights;    // of each choice
  // Only for kernels that group the choices: how many each expert has (zero beforehand), and
  // which, as (experts, tokens). Their order varies from run to run, but no result depends on it.
  int32_t* counts;
  int32_t* members;
};

// Some choices of one expert.
struct ExpertGroup {
  int expert, count;
  int first;               // of consecutive choices,
  const int32_t* members;  // unless they are listed

  __device__ __forceinline__ int choice(int row) const {
    return members ? members[row] : first + row;
  }
};

struct GroupedGemm {
  Routes routes;
  int tokens, experts, choices;
  FastDivmod choices_per_input;  // top_k where the inputs are the tokens, or else 1
  int64_t k, n;
  Rows inputs;
  const void* weights;        // (experts, gated ? 2 * n : n, k)
  QuantizedMatrix quantized;  // or the same quantised
  const float* bias;          // only with quantised weights
  void* outputs;              // (choices, n)
  Activation activation;
  bool gated;
  bool weighted;  // by the choice's weight

  SSMRT_INLINE int64_t rows() const { return gated ? 2 * n : n; }

  template <class T>
  __device__ __forceinline__ const T* input(int choice) const {
    return inputs.row<T>(choices_per_input.quotient(choice));
  }

  // Outputs past the end read the last row instead, and are never stored.
  template <class T>
  __device__ __forceinline__ const T* weight_row(int expert, int64_t output, bool is_value) const {
    const int64_t row = (output < n ? output : n - 1) + (is_value ? n : 0);
    return static_cast<const T*>(weights) + (expert * rows() + row) * k;
  }

  __device__ __forceinline__ float factor(int choice) const {
    return weighted ? routes.weights[choice] : 1.0f;
  }

  // At most how many groups of up to `size` there are. The host does not know the experts' counts:
  // it launches this many blocks, and each finds its own group.
  int64_t max_groups(int size) const {
    if (routes.counts) return choices / size + std::min(experts, choices);
    return routes.experts ? choices : (int64_t{choices} + size - 1) / size;
  }

  // False past the last group. A whole warp calls this.
  template <int kSize>
  __device__ __forceinline__ bool find_group(int number, ExpertGroup& group) const {
    if (!routes.counts) {
      group = routes.experts
                  ? ExpertGroup{routes.experts[number], 1, number, nullptr}
                  : ExpertGroup{0, min(choices - number * kSize, kSize), number * kSize, nullptr};
      return true;
    }
    for (int first = 0; first < experts; first += 32) {
      const int expert = first + threadIdx.x % 32;
      const int count = expert < experts ? routes.counts[expert] : 0;
      const int groups = (count + kSize - 1) / kSize, through = warp_inclusive_sum(groups);
      const int owner = __ffs(__ballot_sync(kFullMask, number < through)) - 1;
      if (owner >= 0) {
        const int skipped = (number - __shfl_sync(kFullMask, through - groups, owner)) * kSize;
        group = {first + owner, min(__shfl_sync(kFullMask, count, owner) - skipped, kSize), 0,
                 routes.members + int64_t{first + owner} * tokens + skipped};
        return true;
      }
      number -= __shfl_sync(kFullMask, through, 31);
    }
    return false;
  }
};

// For quantised weights, in groups of 64 rows if `many` and otherwise of 8.
void run_quantized(GroupedGemm gemm, DType type, bool many, const Context& context);

}  // namespace ssmrt::cuda
