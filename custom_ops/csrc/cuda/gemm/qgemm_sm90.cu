// The small-M GEMM on quantised weights, for any number of rows. Dequantising and the tensor cores
// bound it.
//
// A warpgroup multiplies two bands of weights by 64 rows of x. It dequantises one K step into
// registers while the previous step's wgmma runs. That rounds each weight, an integer times its
// scale, to 16 bits.
#include "cuda/gemm/dequantize.cuh"
#include "cuda/gemm/kernels.h"
#include "cuda/gemm/small_m_sm90.cuh"

namespace ssmrt::cuda {
namespace {

// Two warps share a band. Lane 4 r + t has rows 2 r and 2 r + 1 of its warp's 16.
template <class T, int kBits>
struct QuantizedFormat {
  using Bias = float;
  static constexpr int kStoredTile = QuantizedMatrix::kScaleBytes + 128 * kBits;
  static constexpr int kFeatures = 64, kBytes = 4 * kStoredTile;

  // A box is (bands, two tiles, the words of a tile).
  static CUtensorMap tensor_map(const Gemm& gemm, unsigned features) {
    const cuuint64_t blocks = gemm.quantized.blocks, bands = gemm.quantized.bands;
    return make_tensor_map(gemm.quantized.data, CU_TENSOR_MAP_DATA_TYPE_UINT64,
                           {kStoredTile / 8, blocks, 1, bands},
                           {kStoredTile, blocks * kStoredTile, blocks * kStoredTile},
                           {kStoredTile / 8, 2, 1, features / 32}, CU_TENSOR_MAP_SWIZZLE_NONE,
                           CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
  }

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  static __device__ __forceinline__ TmaCoord coordinates(int feature, int input) {
    return {feature / 32, input / 32, 0};
  }

  static __device__ __forceinline__ void consume(const small_m::Block& block) {
    using Mma = TileMma<T, true>;
    Accumulator sums = {};
    fence_registers(sums.at);
    Stage stage(block.plan.ring);
    uint32_t last_stage = 0;
    FragmentA even, odd;
    const auto add_step = [&](int step, FragmentA& weights) {
      stage.wait_full();
      weights = dequantize_step(stage.data() + kTileBytes + threadIdx.x / 64 * 2 * kStoredTile);
      fence_registers(weights.at);
      Mma::fence();
      Mma::template gemm<OperandB::kTransposed>(sums, weights, stage.data(), true);
      Mma::commit();
      wgmma_wait<1>();
      if (step > 0) mbarrier_arrive(last_stage);
      last_stage = stage.empty();
      stage.advance();
    };
#pragma unroll 1
    for (int step = 0; step < block.plan.steps; step += 2) {
      add_step(step, even);
      if (step + 1 == block.plan.steps) break;
      add_step(step + 1, odd);
    }
    Mma::template wait<0>(sums);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int token = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
      if (token >= block.tokens()) break;
      const float (&own)[4] = sums.at[i / 2];
      *reinterpret_cast<float2*>(block.sums_of(token) + feature()) = {own[i % 2], own[2 + i % 2]};
    }
  }

 private:
  // Of the block's features, the first of this lane's two.
  static __device__ __forceinline__ int feature() {
    return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 * 2;
  }

  static __device__ __forceinline__ FragmentA dequantize_step(const char* two_tiles) {
    FragmentA weights;
    const int row = feature() % 32, t = threadIdx.x % 4;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const char* tile = two_tiles + k / 2 * kStoredTile;
      const __half2 scales = *reinterpret_cast<const __half2*>(tile + 2 * row);
      // Inputs 2 t and 2 t + 1 of 16 are in group t / 2, and those 8 further in group t / 2 + 2.
      const char* group = tile + QuantizedMatrix::kScaleBytes +
                          128 * (t / 2 + (kBits == 8 ? k % 2 * 4 : 0)) + 4 * row;
      const uint2 near = *reinterpret_cast<const uint2*>(group),
                  far = *reinterpret_cast<const uint2*>(group + 256);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const bool is_odd = i % 2;
        const uint32_t both =
            __byte_perm(is_odd ? near.y : near.x, is_odd ? far.y : far.x, t % 2 ? 0x7362 : 0x5140);
        const uint32_t integers = kBits == 4
                                      ? Integers<T>::of_nibbles(both >> (i / 2 * 8 + k % 2 * 4))
                                      : Integers<T>::of_bytes(both >> i / 2 * 8);
        weights.at[k][i] = Scale<T>(is_odd ? scales.y : scales.x).apply(integers);
      }
    }
    return weights;
  }
#endif
};

template <class Format>
void launch_qgemm(const Gemm& gemm, const Context& context) {
  const Device& device = context.device();
  const auto cycles = [&](const small_m::Plan& plan) {
    const int64_t waves = ceil_div(plan.blocks, device.sm_count);
    return waves * (plan.steps * (100 + 125 * plan.groups) + 3000 + 200 * plan.splits);
  };
  small_m::run<Format>(gemm, *small_m::cheapest_plan<Format>(gemm, INT32_MAX, cycles, device),
                       context);
}

}  // namespace

std::optional<Declined> qgemm_sm90_declines(const Gemm& gemm, const Context& context) {
  if (!gemm.quantized.data) return Declined::kType;
  if (const auto declined = small_m::declines(gemm, context.device())) return declined;
  const int64_t blocks = ceil_div(gemm.m, small_m::kTokens) * ceil_div(gemm.n, 64);
  return blocks > INT32_MAX ? std::optional(Declined::kTooLarge) : std::nullopt;
}

Fused run_qgemm_sm90(const Gemm& gemm, const Context& context) {
  with_16_bit_type(gemm.x.type, [&](auto type) {
    using T = decltype(type);
    (gemm.quantized.bits == 4 ? launch_qgemm<QuantizedFormat<T, 4>>
                              : launch_qgemm<QuantizedFormat<T, 8>>)(gemm, context);
  });
  return {};
}

}  // namespace ssmrt::cuda
