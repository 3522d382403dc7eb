// The statistics of a pixel's channels, which a GEMM gathers as they pass, for Conv::input_norm.
#pragma once

#include "cuda/arch/mma_step.cuh"
#include "ops/module/conv.h"

namespace ssmrt::cuda::conv {

// One pass suffices for 16-bit inputs: their own rounding drowns the variance before fp32 does.
__device__ __forceinline__ float standardizing_scale(const Standardization& norm, float2 moments,
                                                     float inverse_count) {
  const float mean = norm.subtracts_mean ? moments.x * inverse_count : 0;
  return rsqrtf(fmaxf(fmaf(moments.y, inverse_count, -mean * mean), 0) + norm.eps);
}

// The sums and the sums of squares of eight rows, on tensor cores. With the rows as B, and as A
// above eight rows of ones, the result has the squares on its diagonal and the sums below.
class Moments {
 public:
  // `vector` is laid out as for mma_step().
  template <class T>
  __device__ __forceinline__ void add(const Vector16<T>& vector) {
    constexpr uint32_t kOnes = kIsHalf<T> ? 0x3c003c00 : 0x3f803f80;
    if constexpr (sizeof(T) == 2) {
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const uint32_t low = vector.words[i], high = vector.words[i + 1];
        mma<T>(products_, {low, kOnes, high, kOnes}, low, high);
      }
    }
  }

  // Those of row lane / 4. Only the lane on the diagonal has them.
  static __device__ __forceinline__ int diagonal_lane() { return threadIdx.x & 28 | threadIdx.x % 32 / 8; }
  __device__ __forceinline__ float2 on_diagonal() const {
    return threadIdx.x & 4 ? float2{products_[3], products_[1]} : float2{products_[2], products_[0]};
  }

 private:
  float products_[4] = {};
};

}  // namespace ssmrt::cuda::conv
