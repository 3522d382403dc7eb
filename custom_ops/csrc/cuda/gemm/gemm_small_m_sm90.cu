// The small-M GEMM on 16-bit weights, for up to 64 rows. Memory bandwidth bounds it.
#include "cuda/gemm/kernels.h"
#include "cuda/gemm/small_m_sm90.cuh"

namespace ssmrt::cuda {
namespace {

// x is wgmma's operand A, so that a warpgroup can have as few as 32 features.
template <class T>
struct DenseFormat {
  using Bias = T;
  static constexpr int kFeatures = 32, kBytes = kFeatures * 128;

  static CUtensorMap tensor_map(const Gemm& gemm, int features) {
    return make_matrix_tensor_map({gemm.projection.weight, gemm.k}, gemm.n, gemm.k, features);
  }

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  static __device__ __forceinline__ TmaCoord coordinates(int feature, int input) {
    return {feature, 0, input};
  }

  static __device__ __forceinline__ void consume(const small_m::Block& block) {
    const int group = __shfl_sync(kFullMask, threadIdx.x / 128, 0);
    float sums[4][4] = {};
    Stage stage(block.plan.ring);
#pragma unroll 1
    for (int step = 0; step < block.plan.steps; ++step, stage.advance()) {
      stage.wait_full();
      wgmma_tile<T>(sums, stage.data(), stage.data() + kTileBytes + group * kBytes);
      wgmma_wait<0>();
      fence_registers(sums);
      mbarrier_arrive(stage.empty());
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half;
      if (token >= block.tokens()) break;
      float* to = block.sums_of(token) + group * kFeatures + threadIdx.x % 4 * 2;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        *reinterpret_cast<float2*>(to + 8 * j) = {sums[j][2 * half], sums[j][2 * half + 1]};
      }
    }
  }
#endif
};

// One wave of blocks, of which each reads as little as it can.
template <class T>
std::optional<small_m::Plan> plan_for(const Gemm& gemm, const Device& device) {
  const auto elements_read = [&](const small_m::Plan& plan) {
    return plan.steps * (plan.features + gemm.m) + 64 * plan.splits;
  };
  return small_m::cheapest_plan<DenseFormat<T>>(gemm, device.sm_count, elements_read, device);
}

}  // namespace

std::optional<Declined> gemm_small_m_sm90_declines(const Gemm& gemm, const Context& context) {
  if (gemm.quantized.data) return Declined::kType;
  if (const auto declined = small_m::declines(gemm, context.device())) return declined;
  if (gemm.m > small_m::kTokens || !plan_for<__half>(gemm, context.device()))
    return Declined::kTooLarge;
  return std::nullopt;
}

Fused run_gemm_small_m_sm90(const Gemm& gemm, const Context& context) {
  with_16_bit_type(gemm.x.type, [&](auto type) {
    using T = decltype(type);
    small_m::run<DenseFormat<T>>(gemm, *plan_for<T>(gemm, context.device()), context);
  });
  return {};
}

}  // namespace ssmrt::cuda
