// TMA's im2col mode: it copies 64 channels of one tap for a run of a convolution's output pixels,
// across the ends of rows and images, into a swizzled tile. Padding is read as zeros.
#pragma once

#include "cuda/arch/tma.cuh"

namespace ssmrt::cuda {

// The 16-bit tensor's axes are channels, columns, rows and images. The corners of the windows run,
// in `steps`, from `first` to `last` past the last column and row.
inline CUtensorMap make_im2col_tensor_map(void* data, const cuuint64_t (&sizes)[4],
                                          const cuuint64_t (&strides)[3], const int (&first)[2],
                                          const int (&last)[2], const cuuint32_t (&steps)[4],
                                          unsigned pixels) {
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeIm2col)>(
      driver_function("cuTensorMapEncodeIm2col"));
  CUtensorMap map;
  if (!encode || encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, data, sizes, strides, first, last,
                        kTileSide, pixels, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                        CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
    throw std::runtime_error("CUDA, describing an image: the driver refused its layout");
  }
  return map;
}

// `corner` is that of the first pixel's window, and the tap lies `across` and `down` from it.
__device__ __forceinline__ void tma_load_im2col(char* to, const CUtensorMap& map, int4 corner,
                                                uint16_t across, uint16_t down, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8};" ::"r"(shared_address(to)),
      "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(barrier),
      "h"(across), "h"(down)
      : "memory");
}

}  // namespace ssmrt::cuda
