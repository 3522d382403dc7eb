// Synchronisation for warp-specialised kernels: mbarriers and, on sm_90a, the cluster barrier and
// setmaxnreg, which moves registers from producers to consumers. An mbarrier is given by its
// shared_address().
#pragma once

#include "cuda/arch/ptx_sm80.cuh"

namespace ssmrt::cuda {

__device__ __forceinline__ void mbarrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Makes the mbarriers that this thread has initialised visible to TMA and to the cluster.
__device__ __forceinline__ void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ __forceinline__ void mbarrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Counts as `count` arrivals.
__device__ __forceinline__ void mbarrier_arrive(uint32_t barrier, int count) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(count)
               : "memory");
}

// Counts towards a barrier of named_barrier_sync(), without waiting.
__device__ __forceinline__ void named_barrier_arrive(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Arrives when this thread's earlier cp_async() copies are complete.
__device__ __forceinline__ void cp_async_mbarrier_arrive(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Waits until the phase of this parity is complete. On a new mbarrier, parity 1 passes at once.
__device__ __forceinline__ void mbarrier_wait(uint32_t barrier, int parity) {
  asm volatile(
      "{ .reg .pred ended;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
      "@!ended bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// The same on sm_80, which cannot suspend a thread on an mbarrier.
__device__ __forceinline__ void mbarrier_poll(uint32_t barrier, int parity) {
  asm volatile(
      "{ .reg .pred ended;\n"
      "again: mbarrier.test_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
      "@!ended nanosleep.u32 20;\n"
      "@!ended bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// True in exactly one lane. The whole warp must call it.
__device__ __forceinline__ bool elect_one() {
  int elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.b32 %0, 1, 0, one; }"
               : "=r"(elected));
  return elected;
}

// A barrier among all threads of the cluster. Without kRelease, it orders no memory access but
// those before fence_mbarrier_init().
template <bool kRelease>
__device__ __forceinline__ void cluster_sync() {
  if constexpr (kRelease) {
    asm volatile("barrier.cluster.arrive.release;" ::: "memory");
  } else {
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  }
  asm volatile("barrier.cluster.wait.acquire;" ::: "memory");
}

// Arrives at the same mbarrier in another block of the cluster, which must still be running. After
// mbarrier_wait_cluster(), threads there see this thread's earlier writes.
__device__ __forceinline__ void mbarrier_arrive_remote(int block, uint32_t barrier) {
  asm volatile(
      "{ .reg .b32 other; mapa.shared::cluster.u32 other, %0, %1;"
      "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [other]; }" ::"r"(barrier),
      "r"(block)
      : "memory");
}

// A remote arrive without cluster-wide release ordering, which is costly. Use it only when no data
// is handed over.
__device__ __forceinline__ void mbarrier_arrive_remote_relaxed(int block, uint32_t barrier) {
  asm volatile(
      "{ .reg .b32 other; mapa.shared::cluster.u32 other, %0, %1;"
      "mbarrier.arrive.shared::cluster.b64 _, [other]; }" ::"r"(barrier),
      "r"(block)
      : "memory");
}

// The same place in another block of the cluster.
__device__ __forceinline__ uint32_t address_in(int block, uint32_t address) {
  uint32_t result;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(result) : "r"(address), "r"(block));
  return result;
}

// st.async came with CUDA 12.1. In an older build, the kernels that need it are never chosen.
inline constexpr bool kHasStoreAsync = CUDART_VERSION >= 12010;

// Stores to another block, and counts the bytes on its mbarrier.
__device__ __forceinline__ void store_async(uint32_t to, const float (&values)[4],
                                            uint32_t barrier) {
  if constexpr (kHasStoreAsync) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
        "[%5];" ::"r"(to),
        "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "r"(barrier)
        : "memory");
  } else {
    __trap();
  }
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
