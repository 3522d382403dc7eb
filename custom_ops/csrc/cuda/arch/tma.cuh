// TMA, Hopper's asynchronous copy of a box of a tensor: here 64 columns by some rows, between
// global memory and a swizzled tile. Elements outside the tensor are read as zeros.
#pragma once

#include <cuda.h>

#include "cuda/arch/mbarrier.cuh"
#include "cuda/arch/mma_tile.cuh"
#include "cuda/runtime/launch.cuh"

namespace ssmrt::cuda {

// A function of the driver, which the library does not link.
inline void* driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault), name);
#else
  check(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault), name);
#endif
  return function;
}

// Axes go from the innermost outwards. `strides` are in bytes, and leave out the innermost axis.
inline CUtensorMap make_tensor_map(const void* data, CUtensorMapDataType type,
                                   const cuuint64_t (&sizes)[4], const cuuint64_t (&strides)[3],
                                   const cuuint32_t (&box)[4], CUtensorMapSwizzle swizzle,
                                   CUtensorMapL2promotion promotion) {
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      driver_function("cuTensorMapEncodeTiled"));
  const cuuint32_t steps[] = {1, 1, 1, 1};
  CUtensorMap map;
  if (!encode || encode(&map, type, 4, const_cast<void*>(data), sizes, strides, box, steps,
                        CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion,
                        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
    throw std::runtime_error("CUDA, describing a kernel's input: the driver refused its layout");
  }
  return map;
}

// An input of 16-bit elements, shaped (tokens, ranks, heads, columns).
struct TmaTensor {
  Rows rows;
  int64_t tokens, ranks, heads, columns;
};

// A box is one head's 64 columns of `tokens` tokens, with a row for each of `ranks` ranks.
inline CUtensorMap make_tensor_map(
    const TmaTensor& input, unsigned tokens, unsigned ranks,
    CUtensorMapL2promotion promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B) {
  const cuuint64_t sizes[] = {cuuint64_t(input.columns), cuuint64_t(input.heads),
                              cuuint64_t(input.ranks), cuuint64_t(input.tokens)};
  return make_tensor_map(input.rows.data, CU_TENSOR_MAP_DATA_TYPE_UINT16, sizes,
                         {2 * sizes[0], 2 * sizes[0] * sizes[1], 2 * cuuint64_t(input.rows.stride)},
                         {kTileSide, 1, ranks, tokens}, CU_TENSOR_MAP_SWIZZLE_128B, promotion);
}

// A box is 64 columns of `rows` rows of a matrix. L2 also fetches the next 64, which come next.
inline CUtensorMap make_matrix_tensor_map(const Rows& matrix, int64_t height, int64_t width,
                                          unsigned rows) {
  return make_tensor_map({matrix, height, 1, 1, width}, rows, 1,
                         CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
}

struct TmaCoord {
  int token, head, column;
};

__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Arrives, and keeps the phase open until TMA has delivered `bytes` more.
__device__ __forceinline__ void mbarrier_arrive_expect_tx(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

__device__ __forceinline__ void tma_load(char* to, const CUtensorMap& map, TmaCoord at,
                                         uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(to)),
      "l"(&map), "r"(at.column), "r"(at.head), "r"(0), "r"(at.token), "r"(barrier)
      : "memory");
}

// tma_load() for data that is read once, which L2 then evicts first.
__device__ __forceinline__ void tma_load_evict_first(char* to, const CUtensorMap& map, TmaCoord at,
                                                     uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(to)),
      "l"(&map), "r"(at.column), "r"(at.head), "r"(0), "r"(at.token), "r"(barrier),
      "l"(evict_first())
      : "memory");
}

// tma_load() into both blocks of a cluster of two, at the same tile and mbarrier in each.
__device__ __forceinline__ void tma_load_multicast(char* to, const CUtensorMap& map, TmaCoord at,
                                                   uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(to)),
      "l"(&map), "r"(at.column), "r"(at.head), "r"(0), "r"(at.token), "r"(barrier), "h"(uint16_t{3})
      : "memory");
}

// Starts a store. fence_proxy_async() comes before, and the tile must stay until tma_store_wait().
__device__ __forceinline__ void tma_store(const char* from, const CUtensorMap& map, TmaCoord at) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(at.column), "r"(at.head), "r"(0), "r"(at.token), "r"(shared_address(from))
      : "memory");
}

// Waits until this thread's stores have read their tiles.
__device__ __forceinline__ void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

__device__ __forceinline__ void tma_prefetch(const CUtensorMap& map, TmaCoord at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(at.column), "r"(at.head), "r"(0), "r"(at.token)
               : "memory");
}

}  // namespace ssmrt::cuda
