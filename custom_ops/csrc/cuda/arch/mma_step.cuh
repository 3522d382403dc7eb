// A step of a GEMM on mma.sync, over 64 bytes of K, whose operands need no ldmatrix.
//
// A sum does not depend on the order of K, so long as both operands use the same. Lane l therefore
// holds the (l % 4)th 16 bytes of row l / 4, just as one load brings them, for A and for B alike.
// fp32 keeps its accuracy by 3xTF32.
#pragma once

#include "cuda/arch/mma_3xtf32.cuh"

namespace ssmrt::cuda {

template <class T>
inline constexpr int kPerVector = 16 / sizeof(T);

template <class T>
using Vector16 = Vector<T, kPerVector<T>>;

// Elementwise, rounded to T.
template <class T, int kCount>
__device__ __forceinline__ Vector<T, kCount> multiply(Vector<T, kCount> a,
                                                      const Vector<T, kCount>& b) {
  using Word = std::conditional_t<sizeof(T) == 4, float,
                                  std::conditional_t<kIsHalf<T>, __half2, __nv_bfloat162>>;
#pragma unroll
  for (int i = 0; i < a.kWords; ++i) {
    const Word product =
        reinterpret_cast<const Word&>(a.words[i]) * reinterpret_cast<const Word&>(b.words[i]);
    a.words[i] = reinterpret_cast<const uint32_t&>(product);
  }
  return a;
}

// a[i] and b[j] each cover eight rows. sums[i][j] is the 16 x 8 block of a[2 i] and a[2 i + 1] by
// b[j], laid out as mma()'s.
template <class T, int kDown, int kAcross>
__device__ __forceinline__ void mma_step(float (&sums)[kDown][kAcross][4],
                                         const Vector16<T> (&a)[2 * kDown],
                                         const Vector16<T> (&b)[kAcross]) {
#pragma unroll
  for (int k = 0; k < 4; k += 2) {
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
      const uint32_t left[] = {a[2 * i].words[k], a[2 * i + 1].words[k], a[2 * i].words[k + 1],
                               a[2 * i + 1].words[k + 1]};
#pragma unroll
      for (int j = 0; j < kAcross; ++j) {
        const uint32_t right[] = {b[j].words[k], b[j].words[k + 1]};
        if constexpr (sizeof(T) == 4) {
          mma_3xtf32(sums[i][j], Tf32Split<4>(left), Tf32Split<2>(right));
        } else {
          mma<T>(sums[i][j], left, right[0], right[1]);
        }
      }
    }
  }
}

}  // namespace ssmrt::cuda
