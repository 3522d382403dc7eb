// The GEMM for fp32 activations on Hopper (see split_fp16.cuh). The tensor cores bound it.
//
// A persistent block takes tiles of 128 features by kTokens. A producer warp loads the steps by
// TMA, and two consumer warpgroups have 64 features each. One splits its weights and adds up its
// last step while the other's wgmma runs.
#include "cuda/arch/pdl.cuh"
#include "cuda/arch/tma.cuh"
#include "cuda/gemm/kernels.h"
#include "cuda/gemm/split_fp16.cuh"
#include "cuda/gemm/tma_pipeline.cuh"

namespace ssmrt::cuda {
namespace split_fp16 {
namespace {

constexpr int kConsumerThreads = 256;
// Tiles of tokens that pass over all the weights together, so that both stay in L2 between uses.
constexpr int kGroup = 16;

struct Plan {
  Inputs x;
  Ring ring;  // a stage has the tokens' heads, their tails, and the weights
  int token_tiles, feature_tiles;

  // Calls visit(first_feature, first_token) for each tile of this block.
  template <int kTokens, class Visit>
  __device__ __forceinline__ void each_tile(const Visit& visit) const {
    for (int tile = blockIdx.x; tile < token_tiles * feature_tiles; tile += gridDim.x) {
      const int first = tile / (kGroup * feature_tiles) * kGroup;
      const int within = tile - first * feature_tiles, count = min(kGroup, token_tiles - first);
      visit(within / count * kFeatures, (first + within % count) * kTokens);
    }
  }
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
template <class W, int kTokens>
__device__ __forceinline__ void produce(const Plan& plan, const CUtensorMap& x,
                                        const CUtensorMap& weights) {
  Stage stage(plan.ring);
  plan.each_tile<kTokens>([&](int feature, int token) {
    for (int step = 0; step < plan.x.steps; ++step, stage.advance()) {
      stage.wait_empty();
      mbarrier_arrive_expect_tx(stage.full(), plan.ring.stage_bytes);
#pragma unroll
      for (int panel = 0; panel < kPanels<W>; ++panel) {
        tma_load(stage.data() + 2 * kTokens * 128 + panel * kPanelBytes, weights,
                 {feature, 0, (kPanels<W> * step + panel) * kStep}, stage.full());
      }
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        tma_load(stage.data() + part * kTokens * 128, x, {token, 0, (2 * step + part) * kStep},
                 stage.full());
      }
    }
  });
}

template <class W, int kTokens>
__device__ __forceinline__ void consume(const Gemm& gemm, const Plan& plan) {
  Stage stage(plan.ring);
  float own[kTokens / 8][4] = {};
  const auto multiply = [&](const FragmentA& weights, const char* tokens, bool adds) {
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      wgmma<__half, false>(own, weights.at[k], tile_descriptor(tokens, 32 * k), adds || k > 0);
    }
  };
  plan.each_tile<kTokens>([&](int feature, int token) {
    float sums[kTokens / 8][4] = {};
#pragma unroll 1
    for (int step = 0; step < plan.x.steps; ++step, stage.advance()) {
      stage.wait_full();
      const char *head = stage.data(), *tail = head + kTokens * 128;
      Weights<W> weights(tail + kTokens * 128);
      fence_registers(weights.head.at);
      if (sizeof(W) == 4) fence_registers(weights.tail.at);
      fence_registers(own);
      wgmma_fence();
      multiply(weights.head, tail, false);
      if (sizeof(W) == 4) multiply(weights.tail, head, true);
      multiply(weights.head, head, true);
      wgmma_commit();
      wgmma_wait<0>();
      fence_registers(own);
      if (threadIdx.x % 32 == 0) mbarrier_arrive(stage.empty());
      weights.add(sums, own);
    }
    store(gemm, plan.x, feature, token, sums);
  });
}
#endif

template <class W, int kTokens>
__global__ void __launch_bounds__(kConsumerThreads + 128, 1)
    gemm_split_sm90(const __grid_constant__ Gemm gemm, const __grid_constant__ Plan plan,
                    const __grid_constant__ CUtensorMap x,
                    const __grid_constant__ CUtensorMap weights) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  if (threadIdx.x == kConsumerThreads) {
    prefetch_tensor_map(x);
    prefetch_tensor_map(weights);
    Stage::init_barriers(plan.ring, kConsumerThreads / 32);
  }
  __syncthreads();
  pdl_wait();
  pdl_launch_dependents();
  if (__shfl_sync(kFullMask, threadIdx.x / kConsumerThreads, 0)) {
    setmaxnreg_dec<40>();
    if (threadIdx.x == kConsumerThreads) produce<W, kTokens>(plan, x, weights);
  } else {
    setmaxnreg_inc<232>();
    consume<W, kTokens>(gemm, plan);
  }
#endif
}

template <class W, int kTokens>
void launch_tiles(const Gemm& gemm, const Context& context) {
  const Device& device = context.device();
  const Plan plan{split_inputs(gemm, context),
                  Ring::within(device.shared_memory, 2 * kTokens * 128 + kPanels<W> * kPanelBytes),
                  static_cast<int>(ceil_div(gemm.m, kTokens)),
                  static_cast<int>(ceil_div(gemm.n, kFeatures))};
  const int64_t pitch = plan.x.pitch(), halves = gemm.k * kPanels<W>;
  launch_pdl(gemm_split_sm90<W, kTokens>,
             int64_t{std::min(plan.token_tiles * plan.feature_tiles, device.sm_count)},
             kConsumerThreads + 128, plan.ring.bytes(), context, gemm, plan,
             make_matrix_tensor_map({plan.x.parts, pitch}, gemm.m, pitch, kTokens),
             make_matrix_tensor_map({gemm.projection.weight, halves}, gemm.n, halves, kFeatures));
}

// A step costs about as much as 32 more tokens would.
int64_t cost_of(const Gemm& gemm, int tokens, const Device& device) {
  const int64_t tiles = ceil_div(gemm.m, tokens) * ceil_div(gemm.n, kFeatures);
  return ceil_div(tiles, device.sm_count) * (tokens + 32);
}

}  // namespace
}  // namespace split_fp16

std::optional<Declined> gemm_split_sm90_declines(const Gemm& gemm, const Context& context) {
  if (const auto declined = split_fp16::declines(gemm)) return declined;
  return context.device().hopper ? std::nullopt : std::optional(Declined::kArchitecture);
}

Fused run_gemm_split_sm90(const Gemm& gemm, const Context& context) {
  using namespace split_fp16;
  const int tokens = std::min({128, 96, 32}, [&](int a, int b) {
    return cost_of(gemm, a, context.device()) < cost_of(gemm, b, context.device());
  });
  with_type(gemm.weight_type(), [&](auto type) {
    using W = decltype(type);
    (tokens == 128  ? launch_tiles<W, 128>
     : tokens == 96 ? launch_tiles<W, 96>
                    : launch_tiles<W, 32>)(gemm, context);
  });
  return {};
}

}  // namespace ssmrt::cuda
