// Dequantises a matrix to 16-bit elements, for cuBLASLt. Memory bandwidth bounds it.
//
// A warp takes two neighbouring tiles, and a lane eight columns of eight rows. So loads have 16
// bytes, and each store of a warp fills four whole cache lines.
#include "cuda/gemm/dequantize.cuh"

#include <utility>

#include "cuda/arch/pdl.cuh"
#include "cuda/gemm/kernels.h"

namespace ssmrt::cuda {
namespace {

constexpr int kWarps = 8;

template <class T, int kBits>
__global__ void __launch_bounds__(32 * kWarps)
    dequantize_matrix(QuantizedMatrix from, int n, int k, T* to) {
  const unsigned number = blockIdx.x * kWarps + threadIdx.x / 32, across = (from.blocks + 1) / 2;
  const int lane = threadIdx.x % 32, band = number / across;
  const int column = 64 * (number % across) + 8 * (lane % 8), first_row = 8 * (lane / 8);
  pdl_launch_dependents();
  if (band >= from.bands || column >= k) return pdl_wait();
  const uint8_t* tile = from.tile(band, column / 32);
  const int first_group = column % 32 / 4;
  const auto scales = Vector<__half, 8>::load(tile + 2 * first_row);
  Vector<float, 8> groups[2];  // a word for each row
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    groups[i] = Vector<float, 8>::load(tile + QuantizedMatrix::kScaleBytes +
                                       128 * ((first_group + i) % kBits) + 4 * first_row);
  }
  pdl_wait();
#pragma unroll
  for (int row = 0; row < 8; ++row) {
    const __half2 two = reinterpret_cast<const __half2&>(scales.words[row / 2]);
    const Scale<T> scale(row % 2 ? two.y : two.x);
    Vector<T, 8> values;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t pair = __byte_perm(groups[i / 2].words[row], 0, i % 2 ? 0x4342 : 0x4140);
      values.words[i] =
          scale.apply(kBits == 8 ? Integers<T>::of_bytes(pair)
                                 : Integers<T>::of_nibbles(pair >> (first_group & 4)));
    }
    const int feature = 32 * band + first_row + row;
    if (feature < n) values.store(to + feature * k + column);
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
  if (!aligned(16, gemm.quantized.data)) return Declined::kAlignment;
  return std::nullopt;
}

Gemm dequantize(Gemm gemm, const Context& context) {
  const QuantizedMatrix from = std::exchange(gemm.quantized, {});
  with_16_bit_type(gemm.x.type, [&](auto type) {
    using T = decltype(type);
    T* const to = context.scratch<T>(gemm.n * gemm.k);
    launch_pdl(from.bits == 4 ? dequantize_matrix<T, 4> : dequantize_matrix<T, 8>,
               ceil_div(from.bands * ceil_div(from.blocks, 2), kWarps), 32 * kWarps, 0, context,
               from, static_cast<int>(gemm.n), static_cast<int>(gemm.k), to);
    gemm.projection.weight = to;
  });
  return gemm;
}

}  // namespace ssmrt::cuda
