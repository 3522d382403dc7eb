// 3xTF32: GEMMs of fp32 matrices on tensor cores, with fp32's accuracy.
//
// Each element is split into its leading 11 bits, which TF32 holds exactly, and the rest. Three of
// the four partial products then carry all but 2^-21 of the result.
#pragma once

#include "cuda/arch/ptx_sm80.cuh"

namespace ssmrt::cuda {

template <int kCount>
struct Tf32Split {
  uint32_t head[kCount], tail[kCount];

  Tf32Split() = default;
  __device__ __forceinline__ explicit Tf32Split(const uint32_t (&bits)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      head[i] = (bits[i] + 0x1000u) & 0xffffe000u;
      tail[i] = __float_as_uint(__uint_as_float(bits[i]) - __uint_as_float(head[i]));
    }
  }
};

// sums (16 x 8) += a (16 x 8) b (8 x 8), laid out as for mma_tf32. Tensor cores truncate as they
// add, which would bias a long sum, so the running sum is added outside them.
__device__ __forceinline__ void mma_3xtf32(float (&sums)[4], const Tf32Split<4>& a,
                                           const Tf32Split<2>& b) {
  float product[4] = {};
  mma_tf32(product, a.tail, b.head[0], b.head[1]);
  mma_tf32(product, a.head, b.tail[0], b.tail[1]);
  mma_tf32(product, a.head, b.head[0], b.head[1]);
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] += product[i];
}

}  // namespace ssmrt::cuda
