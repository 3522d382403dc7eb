// The sm_90a instructions by which the warps of a block, and the blocks of a cluster, divide a job:
// barriers in shared memory, the cluster's barrier, and the trading of registers.
#pragma once

#include "cuda/arch/ptx_sm80.cuh"

namespace ssmrt::cuda {

__device__ __forceinline__ void mbarrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Lets copies complete on the barriers that this thread has initialised.
__device__ __forceinline__ void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ __forceinline__ void mbarrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// As if this thread arrived twice.
__device__ __forceinline__ void mbarrier_arrive_twice(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], 2;" ::"r"(barrier) : "memory");
}

// Counts towards a barrier of named_barrier_sync(), without waiting.
__device__ __forceinline__ void named_barrier_arrive(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Arrives once the copies that this thread has started have landed.
__device__ __forceinline__ void cp_async_mbarrier_arrive(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Waits for the end of the phase of this parity. On a new barrier, phase 1 has just ended.
__device__ __forceinline__ void mbarrier_wait(uint32_t barrier, int parity) {
  asm volatile(
      "{ .reg .pred ended;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
      "@!ended bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// True in one lane of the warp, which calls this.
__device__ __forceinline__ bool elect_one() {
  int elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.b32 %0, 1, 0, one; }"
               : "=r"(elected));
  return elected;
}

// A barrier of all the cluster's threads. Unless `kPublishes`, it orders only
// fence_mbarrier_init().
template <bool kPublishes>
__device__ __forceinline__ void cluster_sync() {
  if constexpr (kPublishes) {
    asm volatile("barrier.cluster.arrive.release;" ::: "memory");
  } else {
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  }
  asm volatile("barrier.cluster.wait.acquire;" ::: "memory");
}

// Arrives at the same barrier in another block of the cluster, which must not have ended. Those who
// mbarrier_wait_cluster() there then see this thread's earlier writes.
__device__ __forceinline__ void mbarrier_arrive_remote(int block, uint32_t barrier) {
  asm volatile(
      "{ .reg .b32 other; mapa.shared::cluster.u32 other, %0, %1;"
      "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [other]; }" ::"r"(barrier),
      "r"(block)
      : "memory");
}

// The same without its fence, which is slow.
__device__ __forceinline__ void mbarrier_arrive_remote_relaxed(int block, uint32_t barrier) {
  asm volatile(
      "{ .reg .b32 other; mapa.shared::cluster.u32 other, %0, %1;"
      "mbarrier.arrive.shared::cluster.b64 _, [other]; }" ::"r"(barrier),
      "r"(block)
      : "memory");
}

__device__ __forceinline__ void mbarrier_wait_cluster(uint32_t barrier, int parity) {
  asm volatile(
      "{ .reg .pred ended;\n"
      "again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 ended, [%0], %1;\n"
      "@!ended bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

template <int kRegisters>
__device__ __forceinline__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace ssmrt::cuda
