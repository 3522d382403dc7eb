// A grouped GEMM: each row of the output takes the matrix of the expert that was chosen for it. A
// plain layer is the case of one expert.
#pragma once

#include "core/quantized_matrix.h"
#include "cuda/arch/activation.cuh"
#include "cuda/arch/fast_divmod.cuh"
#include "cuda/arch/warp_reduce.cuh"
#include "cuda/runtime/context.h"

namespace ssmrt::cuda {

// Consecutive rows of one expert.
struct alignas(16) ExpertGroup {
  int expert, first, count;
};

struct GroupedGemm {
  // If the rows are sorted by expert, their groups. The host does not know how many there are, so
  // the list has max_groups() entries and ends with empty ones.
  const ExpertGroup* groups;
  const int32_t* row_experts;  // or else each row's expert; a plain layer has neither
  const int32_t* sources;      // optional: the row of `inputs` that each row reads
  int experts, m;
  int64_t k, n;
  Rows inputs;
  const void* weights;        // (experts, gated ? 2 * n : n, k)
  QuantizedMatrix quantized;  // or the same quantised
  const float* bias;          // only with quantised weights
  void* outputs;              // (m, n)
  Activation activation;
  bool gated;

  SSMRT_INLINE int64_t weight_rows() const { return gated ? 2 * n : n; }

  __device__ __forceinline__ int source(int row) const { return sources ? sources[row] : row; }

  template <class T>
  __device__ __forceinline__ const T* input(int row) const {
    return inputs.row<T>(source(row));
  }

  // Outputs past the end read the last row instead, and are never stored.
  template <class W>
  __device__ __forceinline__ const W* weight_row(int expert, int64_t output, bool is_value) const {
    const int64_t row = (output < n ? output : n - 1) + (is_value ? n : 0);
    return static_cast<const W*>(weights) + (expert * weight_rows() + row) * k;
  }

  // At most how many groups of up to `size` rows there are.
  SSMRT_INLINE int64_t max_groups(int size) const {
    if (groups) return m / size + (experts < m ? experts : m);
    return row_experts ? m : (int64_t{m} + size - 1) / size;
  }

  template <int kSize>
  __device__ __forceinline__ ExpertGroup group(int number) const {
    if (groups) return groups[number];
    if (row_experts) return {row_experts[number], number, 1};
    return {0, number * kSize, min(m - number * kSize, kSize)};
  }
};

// For quantised weights, in groups of kManyQuantizedRows if `many` and otherwise of 8.
inline constexpr int kManyQuantizedRows = 64;
void run_quantized(GroupedGemm gemm, DType type, bool many, const Context& context);

}  // namespace ssmrt::cuda
