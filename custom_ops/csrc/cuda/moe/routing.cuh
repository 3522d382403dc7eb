// Chooses each token's experts. A warp takes one token, with its scores in shared memory.
#pragma once

#include <cmath>

#include "cuda/arch/warp_reduce.cuh"
#include "cuda/gemm/grouped.cuh"
#include "ops/moe.h"

namespace ssmrt::cuda::moe {

inline constexpr int kRoutingWarps = 4;

// The words of shared memory that a warp needs: scores, ranks and the groups' strengths.
SSMRT_INLINE int routing_words(const Moe& op) { return 2 * op.experts + op.groups; }

// Maps `rank` to a positive integer with the same order. NaN ranks highest, as in PyTorch's sort.
__device__ __forceinline__ uint32_t rank_key(float rank) {
  if (rank != rank) return 0xffffffffu;
  const uint32_t bits = __float_as_uint(rank + 0.0f);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

__device__ __forceinline__ void score_experts(const Moe& op, const float* logits, float* scores) {
  const int lane = threadIdx.x % 32, experts = op.experts;
  if (op.sigmoid) {
    for (int e = lane; e < experts; e += 32) scores[e] = 1.0f / (1.0f + expf(-logits[e]));
    return;
  }
  float top = -INFINITY, total = 0;
  for (int e = lane; e < experts; e += 32) top = fmaxf(top, logits[e]);
  top = warp_max(top);
  for (int e = lane; e < experts; e += 32) total += scores[e] = expf(logits[e] - top);
  total = warp_sum(total);
  for (int e = lane; e < experts; e += 32) scores[e] /= total;
}

// Ranks the experts outside the best groups last.
__device__ __forceinline__ void keep_best_groups(const Moe& op, float* ranks, uint32_t* strengths) {
  const int lane = threadIdx.x % 32, groups = op.groups;
  const int size = static_cast<int>(op.experts) / groups;
  for (int group = lane; group < groups; group += 32) {
    float best = -INFINITY, second = -INFINITY;
#pragma unroll 1
    for (int i = 0; i < size; ++i) {
      const float rank = ranks[group * size + i];
      second = fmaxf(second, fminf(best, rank));
      best = fmaxf(best, rank);
    }
    strengths[group] = rank_key(size > 1 ? best + second : best);
  }
  __syncwarp();
  for (int group = lane; group < groups; group += 32) {
    int ahead = 0;
#pragma unroll 1
    for (int other = 0; other < groups; ++other) {
      ahead += other < group ? strengths[other] >= strengths[group]
                             : strengths[other] > strengths[group];
    }
    if (ahead < op.top_groups) continue;
#pragma unroll 1
    for (int i = 0; i < size; ++i) ranks[group * size + i] = -INFINITY;
  }
}

// Returns the best expert, or the first of several, and removes it from `keys`. Each lane touches
// only its own keys.
__device__ __forceinline__ int take_best(uint32_t* keys, int experts) {
  const int lane = threadIdx.x % 32;
  uint32_t best = 0, first = 0;
#pragma unroll 1
  for (int e = lane; e < experts; e += 32) {
    if (keys[e] > best) best = keys[e], first = e;
  }
  const bool leads = best == __reduce_max_sync(kFullMask, best);
  const int taken = __reduce_min_sync(kFullMask, leads ? first : 0xffffffffu);
  if (taken % 32 == lane) keys[taken] = 0;
  return taken;
}

static __global__ void __launch_bounds__(32 * kRoutingWarps)
    moe_route(const Moe op, Routes routes) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int experts = op.experts, top_k = op.top_k;
  const int64_t token = int64_t{blockIdx.x} * kRoutingWarps + warp;
  if (token >= op.tokens) return;
  float* scores = reinterpret_cast<float*>(shared_memory()) + warp * routing_words(op);
  float* ranks = scores + experts;
  auto* keys = reinterpret_cast<uint32_t*>(ranks);

  score_experts(op, op.router_logits + token * experts, scores);
  for (int e = lane; e < experts; e += 32) {
    ranks[e] = scores[e] + (op.score_bias ? op.score_bias[e] : 0.0f);
  }
  __syncwarp();
  if (op.groups > 1) keep_best_groups(op, ranks, keys + experts);
  __syncwarp();
  for (int e = lane; e < experts; e += 32) keys[e] = rank_key(ranks[e]);

  const int first_choice = token * top_k;
  float total = 0;
  for (int rank = 0; rank < top_k; ++rank) {
    const int expert = take_best(keys, experts);
    total += scores[expert];
    if (rank % 32 == lane) routes.experts[first_choice + rank] = expert;
  }
  const float factor = op.normalize ? op.scale / (total + 1e-20f) : op.scale;
  for (int rank = lane; rank < top_k; rank += 32) {
    const int choice = first_choice + rank, expert = routes.experts[choice];
    routes.weights[choice] = scores[expert] * factor;
    if (routes.counts) {
      routes.members[expert * op.tokens + atomicAdd(routes.counts + expert, 1)] = choice;
    }
  }
}

}  // namespace ssmrt::cuda::moe
