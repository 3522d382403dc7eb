// Hopper's product of two operands in shared memory: 64 rows by up to five spans of 48 columns.
#pragma once

#include "cuda/arch/mma_tile.cuh"

namespace ssmrt::cuda {

inline constexpr int kSpan = 48, kMostSpans = 5;

#define SSMRT_NAMES_1                                                                       \
  "%2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, " \
  "%21, %22, %23, %24, %25"
#define SSMRT_NAMES_2                                                                       \
  SSMRT_NAMES_1                                                                             \
  ", %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, " \
  "%43, %44, %45, %46, %47, %48, %49"
#define SSMRT_NAMES_3                                                                       \
  SSMRT_NAMES_2                                                                             \
  ", %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66, " \
  "%67, %68, %69, %70, %71, %72, %73"
#define SSMRT_NAMES_4                                                                       \
  SSMRT_NAMES_3                                                                             \
  ", %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, " \
  "%91, %92, %93, %94, %95, %96, %97"
#define SSMRT_NAMES_5                                                                    \
  SSMRT_NAMES_4                                                                          \
  ", %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121"
#define SSMRT_FOUR(j) "+f"(sums[j][0]), "+f"(sums[j][1]), "+f"(sums[j][2]), "+f"(sums[j][3])
#define SSMRT_SPAN(j)                                                                        \
  SSMRT_FOUR(j), SSMRT_FOUR(j + 1), SSMRT_FOUR(j + 2), SSMRT_FOUR(j + 3), SSMRT_FOUR(j + 4), \
      SSMRT_FOUR(j + 5)
#define SSMRT_SUMS_1 SSMRT_SPAN(0)
#define SSMRT_SUMS_2 SSMRT_SUMS_1, SSMRT_SPAN(6)
#define SSMRT_SUMS_3 SSMRT_SUMS_2, SSMRT_SPAN(12)
#define SSMRT_SUMS_4 SSMRT_SUMS_3, SSMRT_SPAN(18)
#define SSMRT_SUMS_5 SSMRT_SUMS_4, SSMRT_SPAN(24)
// The operands are listed as outputs, so that their numbers do not depend on the width.
#define SSMRT_PRODUCT(type, spans, columns)                                          \
  if constexpr (8 * kBlocks == columns)                                              \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type \
               " {" SSMRT_NAMES_##spans "}, %0, %1, 1, 1, 1, 0, 0;"                  \
               : "+l"(a), "+l"(b), SSMRT_SUMS_##spans::"memory")
#define SSMRT_PRODUCTS(type)   \
  SSMRT_PRODUCT(type, 1, 48);  \
  SSMRT_PRODUCT(type, 2, 96);  \
  SSMRT_PRODUCT(type, 3, 144); \
  SSMRT_PRODUCT(type, 4, 192); \
  SSMRT_PRODUCT(type, 5, 240)

// Starts sums += left right^T, over the 64 columns of two tiles. The sums lie as TileSums' do.
template <class T, int kBlocks>
__device__ __forceinline__ void wgmma_ss(float (&sums)[kBlocks][4], const char* left,
                                         const char* right) {
  static_assert(8 * kBlocks % kSpan == 0 && 8 * kBlocks <= kMostSpans * kSpan);
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    uint64_t a = describe_tile(left, 32 * k), b = describe_tile(right, 32 * k);
    if constexpr (kIsHalf<T>) {
      SSMRT_PRODUCTS("f16");
    } else {
      SSMRT_PRODUCTS("bf16");
    }
  }
  wgmma_commit();
}

#undef SSMRT_PRODUCTS
#undef SSMRT_PRODUCT
#undef SSMRT_SUMS_5
#undef SSMRT_SUMS_4
#undef SSMRT_SUMS_3
#undef SSMRT_SUMS_2
#undef SSMRT_SUMS_1
#undef SSMRT_SPAN
#undef SSMRT_FOUR
#undef SSMRT_NAMES_5
#undef SSMRT_NAMES_4
#undef SSMRT_NAMES_3
#undef SSMRT_NAMES_2
#undef SSMRT_NAMES_1

}  // namespace ssmrt::cuda
