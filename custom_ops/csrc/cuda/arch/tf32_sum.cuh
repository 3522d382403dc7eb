// A short sum of 3xTF32 products that stays in the tensor cores' accumulators.
#pragma once

#include "cuda/arch/mma_3xtf32.cuh"

namespace ssmrt::cuda {

// 16 x 8 sums, laid out as mma_tf32's. Tensor cores truncate as they add, so the small products
// have their own accumulator, and the large one is truncated only once for each term.
class Tf32Sum {
 public:
  __device__ __forceinline__ void add(const Tf32Split<4>& a, const Tf32Split<2>& b) {
    mma_tf32(small_, a.tail, b.head[0], b.head[1]);
    add(a.head, b);
  }

  // For an `a` that TF32 holds exactly, as it does fp16 and bf16.
  __device__ __forceinline__ void add(const uint32_t (&a)[4], const Tf32Split<2>& b) {
    mma_tf32(large_, a, b.head[0], b.head[1]);
    mma_tf32(small_, a, b.tail[0], b.tail[1]);
  }

  __device__ __forceinline__ float operator[](int i) const { return large_[i] + small_[i]; }

 private:
  float large_[4] = {}, small_[4] = {};
};

}  // namespace ssmrt::cuda
