// A plain linear layer on up to 64 tokens. Memory bounds it.
#include "cuda/gemm/kernels.h"
#include "cuda/gemm/small_m_sm90.cuh"

namespace ssmrt::cuda {
namespace {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Starts sums += x weights^T, for a tile of inputs and 32 rows of a tile of weights.
template <class T>
__device__ __forceinline__ void wgmma_rs(float (&d)[16], const char* x, const char* weights) {
#define SSMRT_FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SSMRT_PRODUCT(type)                                                                    \
  asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32." type "." type                     \
               " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, %16," \
               " %17, 1, 1, 1, 0, 0;"                                                          \
               : SSMRT_FOUR(0), SSMRT_FOUR(4), SSMRT_FOUR(8), SSMRT_FOUR(12)                   \
               : "l"(describe_tile(x, 32 * k)), "l"(describe_tile(weights, 32 * k))            \
               : "memory")
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    if constexpr (kIsHalf<T>) {
      SSMRT_PRODUCT("f16");
    } else {
      SSMRT_PRODUCT("bf16");
    }
  }
  wgmma_commit();
#undef SSMRT_PRODUCT
}

__device__ __forceinline__ void finish_product(float (&d)[16]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;"
               : SSMRT_FOUR(0), SSMRT_FOUR(4), SSMRT_FOUR(8), SSMRT_FOUR(12)::"memory");
#undef SSMRT_FOUR
}

#endif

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
    float sums[16] = {};
    Stage stage(block.plan.ring);
#pragma unroll 1
    for (int step = 0; step < block.plan.steps; ++step, stage.advance()) {
      stage.wait_until_filled();
      wgmma_rs<T>(sums, stage.data(), stage.data() + kTileBytes + group * kBytes);
      finish_product(sums);
      mbarrier_arrive(stage.emptied());
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half;
      if (token >= block.tokens()) break;
      float* to = block.sums_of(token) + group * kFeatures + threadIdx.x % 4 * 2;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        *reinterpret_cast<float2*>(to + 8 * j) = {sums[4 * j + 2 * half],
                                                  sums[4 * j + 2 * half + 1]};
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
