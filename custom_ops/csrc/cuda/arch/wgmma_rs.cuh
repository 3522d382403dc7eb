// The sm_90a instructions of attend_by_warpgroups: turns, and products of a warpgroup's 64 rows in
// registers with panels in shared memory. The pipelined scan shares the products.
#pragma once

#include "cuda/arch/mbarrier.cuh"
#include "cuda/arch/wgmma.cuh"

namespace ssmrt::cuda::attention {

// A numbered barrier between two warpgroups, of which one waits and the other goes on.
__device__ __forceinline__ void wait_for_turn(int number) {
  asm volatile("bar.sync %0, 256;" ::"r"(number) : "memory");
}

__device__ __forceinline__ void give_turn(int number) {
  asm volatile("bar.arrive %0, 256;" ::"r"(number) : "memory");
}

#define SSMRT_SUMS_1(j) "+f"(sums[j][0]), "+f"(sums[j][1]), "+f"(sums[j][2]), "+f"(sums[j][3])
#define SSMRT_SUMS_2(j) SSMRT_SUMS_1(j), SSMRT_SUMS_1(j + 1)
#define SSMRT_SUMS_8(j) \
  SSMRT_SUMS_2(j), SSMRT_SUMS_2(j + 2), SSMRT_SUMS_2(j + 4), SSMRT_SUMS_2(j + 6)
#define SSMRT_OPERANDS_0_31                                                                    \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, " \
  "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SSMRT_OPERANDS_32_63                                                                   \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, " \
  "%50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SSMRT_PRODUCT(type, columns, operands, add_operand, ...)                                   \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, " add_operand                                   \
               ", 0;"                                                                              \
               "wgmma.mma_async.sync.aligned.m64n" columns "k16.f32." type "." type operands "; }" \
               : __VA_ARGS__                                                                       \
               : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(descriptor),          \
                 "r"(int{add}), "n"(int{kDownRows})                                                \
               : "memory")
#define SSMRT_PRODUCT_OF(type)                                                                    \
  if constexpr (kBlocks == 8) {                                                                   \
    SSMRT_PRODUCT(type, "64",                                                                     \
                  " {" SSMRT_OPERANDS_0_31 "}, {%32, %33, %34, %35}, %36, add, 1, 1, %38", "%37", \
                  SSMRT_SUMS_8(0));                                                               \
  } else {                                                                                        \
    SSMRT_PRODUCT(type, "128",                                                                    \
                  " {" SSMRT_OPERANDS_0_31 ", " SSMRT_OPERANDS_32_63                              \
                  "}, {%64, %65, %66, %67}, %68, add, 1, 1, %70",                                 \
                  "%69", SSMRT_SUMS_8(0), SSMRT_SUMS_8(8));                                       \
  }

// Starts sums (64 x 8 kBlocks) = left (64 x 16) right, added to the sums if `add`. The 16 terms run
// along the rows of a panel from the address `right`, or if kDownRows down 16 of its rows, in which
// case the result's columns go on into a second panel, kPanelBytes further.
template <class T, bool kDownRows, int kPanelBytes, int kBlocks>
__device__ __forceinline__ void wgmma_rs(float (&sums)[kBlocks][4], const uint32_t (&left)[4],
                                         uint32_t right, int offset, bool add) {
  static_assert(kBlocks == 8 || kBlocks == 16);
  // In units of 16 bytes: the start, the next panel, the next eight rows. Then the swizzle.
  const uint32_t low = (right >> 4 | kPanelBytes / 16 << 16) + offset / 16;
  const uint64_t descriptor = low | uint64_t{64} << 32 | uint64_t{1} << 62;
  if constexpr (kIsHalf<T>) {
    SSMRT_PRODUCT_OF("f16")
  } else {
    SSMRT_PRODUCT_OF("bf16")
  }
}

#undef SSMRT_PRODUCT_OF
#undef SSMRT_PRODUCT
#undef SSMRT_OPERANDS_32_63
#undef SSMRT_OPERANDS_0_31
#undef SSMRT_SUMS_8
#undef SSMRT_SUMS_2
#undef SSMRT_SUMS_1

}  // namespace ssmrt::cuda::attention
