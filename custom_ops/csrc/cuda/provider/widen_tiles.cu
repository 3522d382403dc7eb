// A quantised matrix as a plain one of 16-bit elements. A lane takes one row of a tile, and a
// warp's neighbours take the next tiles along the row. Memory bounds it.
#include "cuda/launch.cuh"
#include "cuda/provider/kernels.h"

namespace ssmrt::cuda {
namespace {

constexpr int kWarps = 8;

template <class T>
__global__ void __launch_bounds__(32 * kWarps)
    widen(const __grid_constant__ QuantizedLinear op, T* matrix) {
  const Tiles& tiles = op.weight;
  const unsigned number = blockIdx.x * kWarps + threadIdx.x / 32, blocks = tiles.blocks;
  const int lane = threadIdx.x % 32, band = number / blocks, block = number % blocks;
  const int64_t row = band * Tiles::kSide + lane;
  if (row >= op.features) return;
  const uint8_t* tile = tiles.tile(band, block);
  const float scale = to_float(reinterpret_cast<const __half*>(tile)[lane]);
  const auto* words = reinterpret_cast<const uint32_t*>(tile + Tiles::kScaleBytes) + lane;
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
    const int64_t at = block * Tiles::kSide + 8 * piece;
    if (at < op.inputs) store_floats(matrix + row * op.inputs + at, values[piece]);
  }
}

}  // namespace

std::optional<Linear> widen_for_many_tokens(const QuantizedLinear& op, const Context& context) {
  constexpr int64_t kFewestTokens = 128, kMostElements = 1 << 28;
  if (op.tokens < kFewestTokens || op.type == DType::kFloat32 || op.bias || op.inputs % 8 ||
      op.features * op.inputs > kMostElements || !aligned(4, op.weight.data)) {
    return std::nullopt;
  }
  Linear layer{op.tokens, op.inputs, op.features};
  layer.x = {const_cast<void*>(op.x.data), op.type, op.x.stride};
  layer.y = {op.y, op.type, op.features};
  with_16_bit_type(op.type, [&](auto type) {
    auto* matrix = context.scratch<decltype(type)>(op.features * op.inputs);
    launch(widen<decltype(type)>, ceil_div(op.weight.bands * op.weight.blocks, kWarps), 32 * kWarps,
           0, context, op, matrix);
    layer.projection.weight = matrix;
  });
  return layer;
}

}  // namespace ssmrt::cuda
