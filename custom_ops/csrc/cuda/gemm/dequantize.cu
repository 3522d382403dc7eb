// A quantised matrix as a plain one of 16-bit elements. A lane takes one row of a tile, and a
// warp's neighbours take the next tiles along the row. Memory bounds it.
#include "cuda/gemm/kernels.h"
#include "cuda/runtime/launch.cuh"

namespace ssmrt::cuda {
namespace {

constexpr int kWarps = 8;

template <class T>
__global__ void __launch_bounds__(32 * kWarps) widen(const __grid_constant__ Gemm gemm, T* matrix) {
  const QuantizedMatrix& tiles = gemm.quantized;
  const unsigned number = blockIdx.x * kWarps + threadIdx.x / 32, blocks = tiles.blocks;
  const int lane = threadIdx.x % 32, band = number / blocks, block = number % blocks;
  const int64_t row = band * QuantizedMatrix::kSide + lane;
  if (row >= gemm.n) return;
  const uint8_t* tile = tiles.tile(band, block);
  const float scale = to_float(reinterpret_cast<const __half*>(tile)[lane]);
  const auto* words = reinterpret_cast<const uint32_t*>(tile + QuantizedMatrix::kScaleBytes) + lane;
  float values[4][8];
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    const int group = i / 4, shift = i % 4 * 8;
    const int integer = tiles.bits == 8
                            ? static_cast<int8_t>(__ldg(words + 32 * group) >> shift)
                            : (__ldg(words + 32 * (group % 4)) >> (shift + group / 4 * 4) & 15) - 8;
    values[i / 8][i % 8] = integer * scale;
  }
#pragma unroll
  for (int piece = 0; piece < 4; ++piece) {
    const int64_t at = block * QuantizedMatrix::kSide + 8 * piece;
    if (at < gemm.k) store_floats(matrix + row * gemm.k + at, values[piece]);
  }
}

}  // namespace

std::optional<Gemm> widen_for_many_tokens(Gemm gemm, const Context& context) {
  constexpr int64_t kFewestTokens = 128, kMostElements = 1 << 28;
  const QuantizedMatrix tiles = gemm.quantized;
  if (gemm.m < kFewestTokens || gemm.x.type == DType::kFloat32 || gemm.projection.bias ||
      gemm.k % 8 || gemm.n * gemm.k > kMostElements || !aligned(4, tiles.data)) {
    return std::nullopt;
  }
  with_16_bit_type(gemm.x.type, [&](auto type) {
    auto* matrix = context.scratch<decltype(type)>(gemm.n * gemm.k);
    launch(widen<decltype(type)>, ceil_div(tiles.bands * tiles.blocks, kWarps), 32 * kWarps, 0,
           context, gemm, matrix);
    gemm.projection.weight = matrix;
  });
  gemm.quantized = {};
  return gemm;
}

}  // namespace ssmrt::cuda
