// MoE in four kernels that never wait for the host: routing, the experts' two layers, and the sum
// of each token's weighted results.
#include <algorithm>

#include "cuda/kernels.h"
#include "cuda/moe/gather_gemv.cuh"
#include "cuda/moe/grouped_gemm.cuh"
#include "cuda/moe/routing.cuh"
#include "cuda/runtime/launch.cuh"

namespace ssmrt::cuda {
namespace moe {
namespace {

// Scratch memory grows with the tokens, so a long input is run in batches. This many choices still
// give each expert full tiles, and their indices fit 32 bits.
constexpr int64_t kBatchChoices = 1 << 17;

// A thread adds kCount columns of one token's results, always in the order of their ranks.
template <class T, int kCount>
__global__ void __launch_bounds__(256) moe_combine(const Moe op, const T* results) {
  const int64_t token = blockIdx.x;
  for (int64_t column = (blockIdx.y * blockDim.x + threadIdx.x) * kCount; column < op.width;
       column += gridDim.y * blockDim.x * kCount) {
    float sums[kCount] = {};
#pragma unroll 4
    for (int rank = 0; rank < static_cast<int>(op.top_k); ++rank) {
      float values[kCount];
      load_floats(results + (token * op.top_k + rank) * op.width + column, values);
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums[i] += values[i];
    }
    store_floats(static_cast<T*>(op.y) + token * op.width + column, sums);
  }
}

unsigned grid_rows(int64_t wanted) { return std::min<int64_t>(wanted, 65535); }

template <class T>
void combine(const Moe& op, const T* results, const Context& context) {
  const int count = op.width % 4 == 0 && aligned(4 * sizeof(T), op.y) ? 4 : 1;
  launch(count == 4 ? moe_combine<T, 4> : moe_combine<T, 1>,
         dim3(op.tokens, grid_rows(ceil_div(op.width, 128 * count))), 128, 0, context, op, results);
}

template <class T>
void run_layer(const GroupedGemm& gemm, DType type, const Context& context) {
  if (gemm.quantized.data) {
    run_quantized(gemm, type, gemm.routes.counts != nullptr, context);
  } else if (gemm.routes.counts) {
    const FastDivmod across(ceil_div(gemm.rows(), kGroupSide));
    launch(moe_grouped_gemm<T>, gemm.max_groups(kGroupSide) * across.value(), kGroupThreads,
           kGroupSharedBytes, context, gemm, across);
  } else {
    const bool is_vectorized =
        gemm.k * sizeof(T) % 16 == 0 && aligned(16, gemm.inputs.data, gemm.weights);
    const dim3 grid(gemm.choices, grid_rows(ceil_div(gemm.rows(), 2 * kVectorWarps)));
    launch(moe_gather_gemv<T>, grid, 32 * kVectorWarps, 0, context, gemm, is_vectorized);
  }
}

template <class T>
void run_batch(const Moe& op, const Routes& routes, T* hidden, T* results, const Context& context) {
  if (routes.counts) {
    check(cudaMemsetAsync(routes.counts, 0, op.experts * sizeof(int32_t), context.stream()),
          "clearing the experts' counts");
  }
  launch(moe_route, ceil_div(op.tokens, kRoutingWarps), 32 * kRoutingWarps,
         4 * kRoutingWarps * routing_words(op), context, op, routes);

  GroupedGemm both{};
  both.routes = routes;
  both.tokens = op.tokens;
  both.experts = op.experts;
  both.choices = op.tokens * op.top_k;
  GroupedGemm in = both, out = both;
  in.choices_per_input = FastDivmod(op.top_k);
  in.k = out.n = op.width;
  in.n = out.k = op.hidden;
  in.inputs = {op.x, op.width};
  in.weights = op.w_in;
  in.quantized = op.quantized_in;
  in.outputs = hidden;
  in.activation = op.activation;
  in.gated = op.gated;
  run_layer<T>(in, op.type, context);

  out.inputs = {hidden, op.hidden};
  out.weights = op.w_out;
  out.quantized = op.quantized_out;
  out.outputs = results;
  out.weighted = true;
  run_layer<T>(out, op.type, context);
  combine(op, results, context);
}

template <bool kGrouped>
void run_experts(const Moe& op, const Context& context) {
  const int64_t tokens = std::min(op.tokens, kBatchChoices / op.top_k), choices = tokens * op.top_k;
  Routes routes{context.scratch<int32_t>(choices), context.scratch<float>(choices), {}, {}};
  with_type(op.type, [&](auto type) {
    using T = decltype(type);
    T* hidden = context.scratch<T>(choices * op.hidden);
    T* results = context.scratch<T>(choices * op.width);
    if (kGrouped) {
      routes.counts = context.scratch<int32_t>(op.experts);
      routes.members = context.scratch<int32_t>(op.experts * tokens);
    }
    for (int64_t first = 0; first < op.tokens; first += tokens) {
      Moe batch = op;
      batch.tokens = std::min(tokens, op.tokens - first);
      batch.x = static_cast<const T*>(op.x) + first * op.width;
      batch.router_logits = op.router_logits + first * op.experts;
      batch.y = static_cast<T*>(op.y) + first * op.width;
      run_batch(batch, routes, hidden, results, context);
    }
  });
}

std::optional<Declined> groups_decline(const Moe& op, const Context&) {
  if (op.quantized) return std::nullopt;
  if (op.width % 8 || op.hidden % 8) return Declined::kShape;
  if (std::max(op.width, op.hidden) > 1 << 28) return Declined::kTooLarge;
  if (!aligned(16, op.x, op.w_in, op.w_out)) return Declined::kAlignment;
  return std::nullopt;
}

bool groups_suit(const Moe& op, const Context&) {
  return op.tokens > 1 && 2 * op.tokens * op.top_k > op.experts;
}

constexpr Candidate<Moe, Context> kCandidates[] = {
    {"groups", run_experts<true>, groups_decline, groups_suit},
    {"vectors", run_experts<false>},
};

}  // namespace
}  // namespace moe

void run(const Moe& op, const Context& context) { run_best(moe::kCandidates, op, context); }

}  // namespace ssmrt::cuda
