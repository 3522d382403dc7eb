// MoE in kernels that never wait for the host: routing, sorting by expert, the experts' two layers,
// and the sum of each token's weighted results.
#include <algorithm>

#include "cuda/kernels.h"
#include "cuda/moe/gather_gemv.cuh"
#include "cuda/moe/grouped_gemm_sm80.cuh"
#include "cuda/moe/grouped_gemm_sm90.cuh"
#include "cuda/moe/routing.cuh"
#include "cuda/moe/sorting.cuh"

namespace ssmrt::cuda {
namespace moe {
namespace {

// Scratch memory grows with the tokens, so a long input is run in batches. This many choices still
// give each expert full tiles, and their indices fit 32 bits.
constexpr int64_t kBatchChoices = 1 << 17;
constexpr int kRoutingWarps = 4, kCombineThreads = 128;

enum class Method { kVectors, kGroups, kWarpgroups };

__global__ void __launch_bounds__(32 * kRoutingWarps)
    moe_route(const Router router, const float* logits, int tokens, const Routes routes) {
  const int warp = threadIdx.x / 32, token = blockIdx.x * kRoutingWarps + warp;
  pdl_launch_dependents();
  pdl_wait();
  if (token >= tokens) return;
  const int first = token * router.top_k;
  const auto read_logits = [&](const auto& experts, auto& values) {
#pragma unroll
    for (int i = 0; i < sizeof(values) / sizeof(float); ++i) {
      values[i] = logits[int64_t{token} * router.experts + experts[i]];
    }
  };
  route_token(router, read_logits,
              reinterpret_cast<float*>(shared_memory()) + warp * router.scratch_words(),
              routes.experts + first, routes.weights + first);
  for (int rank = threadIdx.x % 32; !routes.rows && rank < router.top_k; rank += 32) {
    routes.sources[first + rank] = token;
  }
}

// A thread adds kCount columns of one token's results, always in the order of their ranks.
template <class T, int kCount>
__global__ void __launch_bounds__(kCombineThreads)
    moe_combine(const Moe op, const Routes routes, const T* results) {
  constexpr int kInFlight = 8;
  const int token = blockIdx.x, top_k = op.top_k;
  pdl_launch_dependents();
  pdl_wait();
  for (int64_t column = (blockIdx.y * blockDim.x + threadIdx.x) * kCount; column < op.width;
       column += gridDim.y * blockDim.x * kCount) {
    float sums[kCount] = {};
    for (int first = 0; first < top_k; first += kInFlight) {
      float values[kInFlight][kCount], weights[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int choice = token * top_k + min(first + i, top_k - 1);
        load_floats(results + (routes.rows ? routes.rows[choice] : choice) * op.width + column,
                    values[i]);
        weights[i] = routes.weights[choice];
      }
#pragma unroll
      for (int i = 0; i < kInFlight * kCount; ++i) {
        float& sum = sums[i % kCount];
        if (first + i / kCount < top_k) sum += weights[i / kCount] * values[i / kCount][i % kCount];
      }
    }
    store_floats(static_cast<T*>(op.y) + token * op.width + column, sums);
  }
}

unsigned grid_rows(int64_t wanted) { return std::min<int64_t>(wanted, 65535); }

template <class T>
void combine(const Moe& op, const Routes& routes, const T* results, const Context& context) {
  constexpr int kWide = 16 / sizeof(T);
  const int count = op.width % kWide == 0 && aligned(16, op.y) ? kWide : 1;
  const int64_t across = ceil_div(op.width, kCombineThreads * count);
  const int threads = round_up(ceil_div(op.width / count, across), 32);
  launch_pdl(count == 1 ? moe_combine<T, 1> : moe_combine<T, kWide>,
             dim3(op.tokens, grid_rows(across)), threads, 0, context, op, routes, results);
}

template <class T, class W>
void run_dense(const GroupedGemm& gemm, const Context& context) {
  if (gemm.groups) {
    const FastDivmod across(ceil_div(gemm.weight_rows(), kGroupSide));
    launch(moe_grouped_gemm_sm80<T, W>, gemm.max_groups(kGroupSide) * across.value(), kGroupThreads,
           kGroupSharedBytes, context, gemm, across);
  } else {
    const bool is_vectorized =
        gemm.k * sizeof(W) % 16 == 0 && aligned(16, gemm.inputs.data, gemm.weights);
    const dim3 grid(gemm.m, grid_rows(ceil_div(gemm.weight_rows(), 2 * kVectorWarps)));
    launch_pdl(moe_gather_gemv<T, W>, grid, 32 * kVectorWarps, 0, context, gemm, is_vectorized);
  }
}

void run_layer(const Moe& op, Method method, const GroupedGemm& gemm, const Context& context) {
  if (op.quantized) return run_quantized(gemm, op.type, method == Method::kGroups, context);
  if (method == Method::kWarpgroups) return run_grouped_sm90(gemm, op.type, context);
  with_type(op.weight_type, [&](auto weight) {
    using W = decltype(weight);
    (op.type == DType::kFloat32 ? run_dense<float, W> : run_dense<W, W>)(gemm, context);
  });
}

int group_size(const Moe& op, Method method) {
  if (op.quantized) return kManyQuantizedRows;
  return method == Method::kWarpgroups ? kSm90GroupRows : kGroupSide;
}

template <class T>
void run_batch(const Moe& op, Method method, const Routes& routes, T* hidden, T* results,
               const Context& context) {
  const Router router = Router::of(op);
  launch_pdl(moe_route, ceil_div(op.tokens, kRoutingWarps), 32 * kRoutingWarps,
             4 * kRoutingWarps * router.scratch_words(), context, router, op.router_logits,
             static_cast<int>(op.tokens), routes);
  GroupedGemm in{routes.groups, routes.experts};
  in.experts = op.experts;
  in.m = op.tokens * op.top_k;
  if (routes.groups) {
    const int size = group_size(op, method);
    const Sorting sorting{in.m, in.experts, static_cast<int>(in.max_groups(size)),
                          FastDivmod(op.top_k), FastDivmod(size)};
    launch_pdl(moe_sort, ceil_div(in.m, kSortThreads) + 1, kSortThreads, 0, context, sorting,
               routes);
  }

  GroupedGemm out = in;
  in.k = out.n = op.width;
  in.n = out.k = op.hidden;
  in.sources = routes.sources;
  in.inputs = {op.x, op.width};
  in.weights = op.w_in;
  in.quantized = op.quantized_in;
  in.outputs = hidden;
  in.activation = op.activation;
  in.gated = op.gated;
  run_layer(op, method, in, context);

  out.inputs = {hidden, op.hidden};
  out.weights = op.w_out;
  out.quantized = op.quantized_out;
  out.outputs = results;
  run_layer(op, method, out, context);
  combine(op, routes, results, context);
}

template <Method kMethod>
void run_experts(const Moe& op, const Context& context) {
  const int64_t tokens = std::min(op.tokens, kBatchChoices / op.top_k), choices = tokens * op.top_k;
  Routes routes{context.scratch<int32_t>(choices), context.scratch<float>(choices)};
  routes.sources = context.scratch<int32_t>(choices);
  with_type(op.type, [&](auto type) {
    using T = decltype(type);
    T* hidden = context.scratch<T>(choices * op.hidden);
    T* results = context.scratch<T>(choices * op.width);
    if (kMethod != Method::kVectors) {
      routes.rows = context.scratch<int32_t>(choices);
      routes.groups = context.scratch<ExpertGroup>(choices / group_size(op, kMethod) + op.experts);
    }
    for (int64_t first = 0; first < op.tokens; first += tokens) {
      Moe batch = op;
      batch.tokens = std::min(tokens, op.tokens - first);
      batch.x = static_cast<const T*>(op.x) + first * op.width;
      batch.router_logits = op.router_logits + first * op.experts;
      batch.y = static_cast<T*>(op.y) + first * op.width;
      run_batch(batch, kMethod, routes, hidden, results, context);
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
    {"warpgroups", run_experts<Method::kWarpgroups>, grouped_sm90_declines, groups_suit},
    {"groups", run_experts<Method::kGroups>, groups_decline, groups_suit},
    {"vectors", run_experts<Method::kVectors>},
};

}  // namespace
}  // namespace moe

void run(const Moe& op, const Context& context) { run_best(moe::kCandidates, op, context); }

}  // namespace ssmrt::cuda
