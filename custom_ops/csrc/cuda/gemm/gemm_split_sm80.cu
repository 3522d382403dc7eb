// The GEMM for fp32 activations on every card, and the kernel that splits x (see split_fp16.cuh).
//
// A block of eight warps multiplies 128 features by 64 tokens, through two cp.async stages. Every
// warp reads all the tokens, so the bandwidth of shared memory bounds it.
#include <algorithm>

#include "cuda/arch/pdl.cuh"
#include "cuda/gemm/kernels.h"
#include "cuda/gemm/split_fp16.cuh"

namespace ssmrt::cuda {
namespace split_fp16 {
namespace {

constexpr int kThreads = 256, kTokens = kTileSide;
constexpr int kSplitThreads = 128;

// A block takes a token, and a thread four inputs at a time: one lane's share of one MMA.
__global__ void __launch_bounds__(kSplitThreads)
    split_rows(const Operand x, int k, bool has_fp32_weights, const Inputs to) {
  __shared__ float warps_largest[kSplitThreads / 32];
  const float* row = element<float>(x, blockIdx.x, 0);
  pdl_launch_dependents();
  pdl_wait();
  float largest = 0;
#pragma unroll 4
  for (int at = 4 * threadIdx.x; at < k; at += 4 * kSplitThreads) {
    float values[4];
    load_floats(row + at, values);
#pragma unroll
    for (float value : values) largest = fmaxf(largest, fabsf(value));
  }
  warps_largest[threadIdx.x / 32] =
      __int_as_float(__reduce_max_sync(kFullMask, __float_as_int(largest)));
  __syncthreads();
#pragma unroll
  for (float other : warps_largest) largest = fmaxf(largest, other);
  const Scale scale(largest);
  if (threadIdx.x == 0) to.factors[blockIdx.x] = scale.inverse;

  const int four = threadIdx.x % 16;
  const int mma = has_fp32_weights ? four / 8 * 2 + four % 2 : four % 4;
  const int lane = has_fp32_weights ? four / 2 % 4 : four / 4;
  auto* pairs = reinterpret_cast<uint32_t*>(to.parts + blockIdx.x * to.pitch()) + 8 * mma + lane;
#pragma unroll 4
  for (int at = 4 * threadIdx.x; at < to.steps * kStep; at += 4 * kSplitThreads) {
    float values[4] = {};
    if (at < k) load_floats(row + at, values);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float low = values[2 * i] * scale.factor, high = values[2 * i + 1] * scale.factor;
      uint32_t* head = pairs + at / kStep * kStep + 4 * i;
      head[kStep / 2] = tails_of(low, high, *head = pack<__half>(low, high));
    }
  }
}

template <class W>
constexpr int kStageBytes = 2 * kTileBytes + kPanels<W> * kPanelBytes;

template <class W>
__global__ void __launch_bounds__(kThreads)
    gemm_split_sm80(const __grid_constant__ Gemm gemm, const Inputs x, int token_tiles) {
  using Mma = TileMma<__half, false>;
  const int first_feature = blockIdx.x / token_tiles * kFeatures;
  const int first_token = blockIdx.x % token_tiles * kTokens;
  const auto stage = [](int step) { return shared_memory() + step % 2 * kStageBytes<W>; };
  const auto fetch = [&](int step) {
    const int vector = threadIdx.x % 8;
#pragma unroll
    for (int first = 0; first < kFeatures; first += kThreads / 8) {
      const int row = first + threadIdx.x / 8;
      const uint32_t to = shared_address(stage(step)) + swizzle_offset(row, vector);
      const __half* parts = x.parts + (first_token + row) * x.pitch() + 2 * kStep * step;
      const W* weights =
          static_cast<const W*>(gemm.projection.weight) + (first_feature + row) * gemm.k;
#pragma unroll
      for (int part = 0; part < 2 && first < kTokens; ++part) {
        cp_async(to + part * kTileBytes, parts + part * kStep + 8 * vector,
                 first_token + row < gemm.m);
      }
#pragma unroll
      for (int panel = 0; panel < kPanels<W>; ++panel) {
        const int at = kStep * step + (8 * panel + vector) * (16 / sizeof(W));
        cp_async(to + 2 * kTileBytes + panel * kPanelBytes, weights + at,
                 first_feature + row < gemm.n && at < gemm.k);
      }
    }
    cp_async_commit();
  };

  Accumulator sums = {};
  fetch(0);
#pragma unroll 1
  for (int step = 0; step < x.steps; ++step) {
    cp_async_wait();
    __syncthreads();
    if (step + 1 < x.steps) fetch(step + 1);
    const char *head = stage(step), *tail = head + kTileBytes;
    const Weights<W> weights(tail + kTileBytes);
    Accumulator own;
    Mma::gemm<OperandB::kTransposed>(own, weights.head, tail, false);
    if (sizeof(W) == 4) Mma::gemm<OperandB::kTransposed>(own, weights.tail, head, true);
    Mma::gemm<OperandB::kTransposed>(own, weights.head, head, true);
    weights.add(sums.at, own.at);
  }
  store(gemm, x, first_feature, first_token, sums.at);
}

}  // namespace

std::optional<Declined> declines(const Gemm& gemm) {
  if (gemm.quantized.data || gemm.x.type != DType::kFloat32) return Declined::kType;
  if (!gemm.is_plain()) return Declined::kOption;
  if (gemm.k == 0 || gemm.k * size_of(gemm.weight_type()) % 16) return Declined::kShape;
  if (std::max({gemm.m, gemm.n, gemm.k}) > 1 << 24 || gemm.m * gemm.n > int64_t{1} << 40) {
    return Declined::kTooLarge;
  }
  if (!rows_start_at(4, gemm.x) || !aligned(16, gemm.projection.weight)) {
    return Declined::kAlignment;
  }
  return std::nullopt;
}

Inputs split_inputs(const Gemm& gemm, const Context& context) {
  Inputs x{nullptr, context.scratch<float>(gemm.m), static_cast<int>(ceil_div(gemm.k, kStep))};
  x.parts = context.scratch<__half>(gemm.m * x.pitch());
  launch_pdl(split_rows, gemm.m, kSplitThreads, 0, context, gemm.x, static_cast<int>(gemm.k),
             gemm.weight_type() == DType::kFloat32, x);
  return x;
}

}  // namespace split_fp16

std::optional<Declined> gemm_split_sm80_declines(const Gemm& gemm, const Context&) {
  return split_fp16::declines(gemm);
}

Fused run_gemm_split_sm80(const Gemm& gemm, const Context& context) {
  using namespace split_fp16;
  const Inputs x = split_inputs(gemm, context);
  const int token_tiles = ceil_div(gemm.m, kTokens);
  with_type(gemm.weight_type(), [&](auto type) {
    using W = decltype(type);
    launch(gemm_split_sm80<W>, token_tiles * ceil_div(gemm.n, kFeatures), kThreads,
           2 * kStageBytes<W>, context, gemm, x, token_tiles);
  });
  return {};
}

}  // namespace ssmrt::cuda
