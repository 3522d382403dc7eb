// wgmma, Hopper's asynchronous MMA. A warpgroup (four consecutive warps) computes 64 rows.
//
// The order is: wgmma_fence(), some wgmma(), wgmma_commit(), and wgmma_wait() before the
// accumulators are read.
#pragma once

#include "cuda/arch/convert.cuh"

namespace ssmrt::cuda {

// Makes this thread's writes to shared memory visible to wgmma and TMA.
__device__ __forceinline__ void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Keeps the compiler from moving a use of these registers across this point. It does not know that
// wgmma is still using them until the wait.
template <int kBlocks>
__device__ __forceinline__ void fence_registers(float (&d)[kBlocks][4]) {
#pragma unroll
  for (int j = 0; j < kBlocks; ++j) {
    asm volatile("" : "+f"(d[j][0]), "+f"(d[j][1]), "+f"(d[j][2]), "+f"(d[j][3]));
  }
}

template <int kBlocks>
__device__ __forceinline__ void fence_registers(uint32_t (&a)[kBlocks][4]) {
#pragma unroll
  for (auto& r : a) asm volatile("" : "+r"(r[0]), "+r"(r[1]), "+r"(r[2]), "+r"(r[3]));
}

__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until all but the newest kPending commits are complete.
template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The descriptor of a matrix that starts `offset` bytes after `address` in this block's shared
// memory. Its rows have 128 bytes and the 128-byte swizzle. An N-major B that is wider than 64
// continues in a second panel, kPanelBytes further on.
template <int kPanelBytes>
__device__ __forceinline__ uint64_t wgmma_descriptor(uint32_t address, int offset) {
  constexpr uint64_t kEightRows = uint64_t{1024 / 16} << 32, kSwizzle128 = uint64_t{1} << 62;
  const uint32_t low = (address >> 4 | kPanelBytes / 16 << 16) + offset / 16;
  return low | kEightRows | kSwizzle128;
}

// Inline PTX numbers every accumulator. For each N, REGS are the numbers and ARGS the operands.
// clang-format off
#define SSMRT_REGS_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define SSMRT_REGS_48 SSMRT_REGS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define SSMRT_REGS_64 SSMRT_REGS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define SSMRT_REGS_80 SSMRT_REGS_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define SSMRT_REGS_96 SSMRT_REGS_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define SSMRT_REGS_128 SSMRT_REGS_96 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58" \
  ", %59, %60, %61, %62, %63"
#define SSMRT_REGS_144 SSMRT_REGS_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define SSMRT_REGS_192 SSMRT_REGS_144 ", %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82" \
  ", %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define SSMRT_REGS_240 SSMRT_REGS_192 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105" \
  ", %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, %118, %119"
#define SSMRT_REGS_256 SSMRT_REGS_240 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define SSMRT_8(j) "+f"(d[j][0]), "+f"(d[j][1]), "+f"(d[j][2]), "+f"(d[j][3])
#define SSMRT_16(j) SSMRT_8(j), SSMRT_8(j + 1)
#define SSMRT_ARGS_32 SSMRT_16(0), SSMRT_16(2)
#define SSMRT_ARGS_48 SSMRT_ARGS_32, SSMRT_16(4)
#define SSMRT_ARGS_64 SSMRT_ARGS_48, SSMRT_16(6)
#define SSMRT_ARGS_80 SSMRT_ARGS_64, SSMRT_16(8)
#define SSMRT_ARGS_96 SSMRT_ARGS_80, SSMRT_16(10)
#define SSMRT_ARGS_128 SSMRT_ARGS_96, SSMRT_16(12), SSMRT_16(14)
#define SSMRT_ARGS_144 SSMRT_ARGS_128, SSMRT_16(16)
#define SSMRT_ARGS_192 SSMRT_ARGS_144, SSMRT_16(18), SSMRT_16(20), SSMRT_16(22)
#define SSMRT_ARGS_240 SSMRT_ARGS_192, SSMRT_16(24), SSMRT_16(26), SSMRT_16(28)
#define SSMRT_ARGS_256 SSMRT_ARGS_240, SSMRT_16(30)
#define SSMRT_ASM(n, type, add, tail, ...)                                              \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #add ", 0;"                       \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type          \
               " {" SSMRT_REGS_##n "}, " tail "; }"                                     \
               : SSMRT_ARGS_##n                                                         \
               : "r"(int{accumulate}), __VA_ARGS__, "l"(b), "n"(int{kNMajorB}) : "memory")
#define SSMRT_TYPED(n, add, ...)                                                        \
  if constexpr (kIsHalf<T>) SSMRT_ASM(n, "f16", add, __VA_ARGS__);                      \
  else SSMRT_ASM(n, "bf16", add, __VA_ARGS__)
// The other arguments are the numbers of the operands after the accumulators.
#define SSMRT_WGMMA(n, i0, i1, i2, i3, i4, i5, i6)                                      \
  if constexpr (8 * kBlocks == n && std::is_integral_v<A>) {                            \
    SSMRT_TYPED(n, i0, "%" #i1 ", %" #i2 ", add, 1, 1, 0, %" #i3, "l"(a));              \
  } else if constexpr (8 * kBlocks == n) {                                              \
    SSMRT_TYPED(n, i0, "{%" #i1 ", %" #i2 ", %" #i3 ", %" #i4 "}, %" #i5 ", add, 1, 1, %" #i6, \
                "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                            \
  } else

// Starts d (64 x N) = a (64 x 16) b (16 x N), added to d if `accumulate`. N is 8 kBlocks, and each
// block d[j] is laid out as mma()'s. `a` is a descriptor, or four registers as mma() takes them.
// The rows of b in shared memory run along K, or along N if kNMajorB.
template <class T, bool kNMajorB, int kBlocks, class A>
__device__ __forceinline__ void wgmma(float (&d)[kBlocks][4], const A& a, uint64_t b,
                                      bool accumulate) {
  SSMRT_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
  SSMRT_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
  SSMRT_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
  SSMRT_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
  SSMRT_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
  SSMRT_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
  SSMRT_WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
  SSMRT_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
  SSMRT_WGMMA(240, 120, 121, 122, 123, 124, 125, 126)
  SSMRT_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
  static_assert(kBlocks < 0, "this N needs a line above");
}
// clang-format on

// wgmma_wait(), which also keeps every use of `d` after it.
template <int kPending>
__device__ __forceinline__ void wgmma_wait(float (&d)[8][4]) {
  wgmma_wait<kPending>();
  asm volatile("" : SSMRT_ARGS_64::"memory");
}

}  // namespace ssmrt::cuda
