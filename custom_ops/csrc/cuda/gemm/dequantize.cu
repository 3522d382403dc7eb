// Dequantises a matrix to 16-bit elements, for cuBLASLt. A warp takes one tile. Four lanes share a
// row, so that their stores fill whole sectors. Memory bandwidth bounds it.
#include <utility>

#include "cuda/gemm/kernels.h"
#include "cuda/runtime/launch.cuh"

namespace ssmrt::cuda {
namespace {

constexpr int kWarps = 8;

template <class T, int kBits>
__global__ void __launch_bounds__(32 * kWarps)
    dequantize_matrix(QuantizedMatrix from, int n, int k, T* to) {
  const unsigned number = blockIdx.x * kWarps + threadIdx.x / 32, blocks = from.blocks;
  const int band = number / blocks, block = number % blocks;
  const int lane = threadIdx.x % 32, column = 32 * block + lane % 4 * 8;
  if (band >= from.bands || column >= k) return;
  const uint8_t* tile = from.tile(band, block);
  const auto* words = reinterpret_cast<const uint32_t*>(tile + QuantizedMatrix::kScaleBytes);
#pragma unroll
  for (int pass = 0; pass < 4; ++pass) {
    const int row = 8 * pass + lane / 4;
    const float scale = to_float(__ldg(reinterpret_cast<const __half*>(tile) + row));
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int group = lane % 4 * 2 + i / 4, shift = i % 4 * 8;
      const uint32_t word = __ldg(words + 32 * (group % kBits) + row) >> shift;
      const int integer =
          kBits == 8 ? static_cast<int8_t>(word) : static_cast<int>(word >> group / 4 * 4 & 15) - 8;
      values[i] = integer * scale;
    }
    if (32 * band + row < n) store_floats(to + (32 * band + row) * k + column, values);
  }
}

}  // namespace

std::optional<Declined> dequantize_declines(const Gemm& gemm, const Context&) {
  if (!gemm.quantized.data || gemm.x.type == DType::kFloat32) return Declined::kType;
  Gemm dense = gemm;
  dense.quantized = {};
  // cuBLASLt would take the bias in y's type, and it is fp32.
  if (!dense.is_plain() || gemm.projection.bias) return Declined::kOption;
  if (gemm.k == 0 || gemm.k % 8) return Declined::kShape;
  if (gemm.m < 32) return Declined::kTooSmall;
  if (gemm.n * gemm.k > 1 << 28) return Declined::kTooLarge;  // 512 MB of scratch memory
  if (!aligned(4, gemm.quantized.data)) return Declined::kAlignment;
  return std::nullopt;
}

Gemm dequantize(Gemm gemm, const Context& context) {
  const QuantizedMatrix from = std::exchange(gemm.quantized, {});
  with_16_bit_type(gemm.x.type, [&](auto type) {
    using T = decltype(type);
    T* const to = context.scratch<T>(gemm.n * gemm.k);
    launch(from.bits == 4 ? dequantize_matrix<T, 4> : dequantize_matrix<T, 8>,
           ceil_div(from.bands * from.blocks, kWarps), 32 * kWarps, 0, context, from,
           static_cast<int>(gemm.n), static_cast<int>(gemm.k), to);
    gemm.projection.weight = to;
  });
  return gemm;
}

}  // namespace ssmrt::cuda
