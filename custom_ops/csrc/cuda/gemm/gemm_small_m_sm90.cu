// A plain linear layer on up to 64 tokens. Memory bounds it.
#include "cuda/gemm/kernels.h"
#include "cuda/gemm/small_m_sm90.cuh"

namespace ssmrt::cuda {
namespace {

// The tokens are the rows of the product, so that a warpgroup can have as few as 32 features.
template <class T>
struct Plain {
  using Bias = T;
  static constexpr int kFeatures = 32, kBytes = kFeatures * 128;

  static CUtensorMap describe(const Gemm& gemm, int features) {
    return make_matrix_tensor_map({gemm.projection.weight, gemm.k}, gemm.n, gemm.k, features);
  }

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  static __device__ __forceinline__ TmaCoord corner(int feature, int input) {
    return {feature, 0, input};
  }

  static __device__ __forceinline__ void multiply(const batch::Block& block) {
    const int group = __shfl_sync(kFullMask, threadIdx.x / 128, 0);
    float sums[4][4] = {};
    Stage stage(block.plan.ring);
#pragma unroll 1
    for (int step = 0; step < block.plan.steps; ++step, stage.advance()) {
      stage.wait_until_filled();
      wgmma_tile<T>(sums, stage.data(), stage.data() + kTileBytes + group * kBytes);
      wgmma_wait<0>();
      fence_registers(sums);
      mbarrier_arrive(stage.emptied());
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

}  // namespace

bool run_batched(const Gemm& gemm, const Context& context) {
  const Device& device = context.device();
  if (gemm.m > batch::kTokens || !batch::can_take(gemm, device)) return false;
  const auto read_by_a_block = [&](const batch::Plan& plan) {
    return plan.steps * (plan.features + gemm.m) + 64 * plan.parts;
  };
  bool ran = false;
  with_16_bit_type(gemm.x.type, [&](auto type) {
    ran = batch::run<Plain<decltype(type)>>(gemm, device.sm_count, read_by_a_block, context);
  });
  return ran;
}

}  // namespace ssmrt::cuda
