// The PTX instructions that the kernels use on every card, one function each.
//
// This folder has its own wrappers because <cuda/ptx> is missing from CUDA 12.0, and CuTe's headers
// add 2 s (sm_80) to 7 s (sm_90) to the 3 s in which nvcc 13.0 compiles a small file.
#pragma once

#include <cstdint>

#include "cuda/arch/convert.cuh"

namespace ssmrt::cuda {

inline constexpr unsigned kFullMask = 0xffffffffu;

// The block's dynamic shared memory.
__device__ __forceinline__ char* shared_memory() {
  extern __shared__ __align__(1024) char dynamic_shared[];
  return dynamic_shared;
}

// A pointer into shared memory as the instructions below take it.
__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// A barrier among `threads` of the block. Number 0 is that of __syncthreads().
__device__ __forceinline__ void named_barrier_sync(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Relative error 2^-22. Results below 2^-126 are 0.
__device__ __forceinline__ float approx_exp2(float u) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(u));
  return result;
}

// Relative error 2^-23.
__device__ __forceinline__ float approx_reciprocal(float u) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(u));
  return result;
}

// Relative error 2^-11: for 16-bit data only.
__device__ __forceinline__ float approx_tanh(float u) {
  float result;
  asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(u));
  return result;
}

__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// An L2 cache policy for data that is read once: its lines are the first to be evicted.
__device__ __forceinline__ uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// Starts a copy of 16 bytes to shared memory, or of 16 zeros (reading nothing) unless `valid`.
__device__ __forceinline__ void cp_async(uint32_t to, const void* from, bool valid = true) {
  asm volatile(
      "{ .reg .pred zeros; setp.eq.b32 zeros, %2, 0;"
      "cp.async.cg.shared.global [%0], [%1], 16, zeros; }" ::"r"(to),
      "l"(from), "r"(int{valid})
      : "memory");
}

// Commits this thread's copies since the last commit as one group.
__device__ __forceinline__ void cp_async_commit() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until all but the newest kPending groups of this thread's copies are complete.
template <int kPending = 0>
__device__ __forceinline__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Four 8 x 8 matrices of 16-bit elements. Lane l names row l % 8 of matrix l / 8, and receives of
// each matrix row l / 4, columns 2 (l % 4) and the next.
__device__ __forceinline__ void ldmatrix(uint32_t (&m)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(row)
               : "memory");
}

// The same, with each matrix transposed.
__device__ __forceinline__ void ldmatrix_trans(uint32_t (&m)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(row)
               : "memory");
}

// Transposes an 8 x 8 matrix that a warp holds as ldmatrix leaves it.
__device__ __forceinline__ uint32_t movmatrix_trans(uint32_t m) {
  uint32_t result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(m));
  return result;
}

// d (16 x 8) += a (16 x 16) b (16 x 8), by one warp. With g = lane / 4 and c = 2 (lane % 4):
//   d[0], d[1]: row g, columns c and c + 1;   d[2], d[3]: row g + 8
//   a[0]: row g, columns c and c + 1;   a[1]: row g + 8;   a[2], a[3]: the same, 8 columns on
//   b0: rows c and c + 1 of column g;   b1: 8 rows on
template <class T>
__device__ __forceinline__ void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0,
                                    uint32_t b1) {
#define SSMRT_MMA(type)                                                      \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kIsHalf<T>) {
    SSMRT_MMA("f16");
  } else {
    SSMRT_MMA("bf16");
  }
#undef SSMRT_MMA
}

// d (16 x 8) += a (16 x 8) b (8 x 8) on fp32 elements, of which the last 13 bits are ignored. d is
// as above; a and b are as above with one element, column or row lane % 4, in place of each pair.
__device__ __forceinline__ void mma_tf32(float (&d)[4], const uint32_t (&a)[4], uint32_t b0,
                                         uint32_t b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

}  // namespace ssmrt::cuda
