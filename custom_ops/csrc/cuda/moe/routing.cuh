// Chooses a token's experts. A warp does so, with its scores in shared memory.
#pragma once

#include <cmath>

#include "cuda/arch/warp_reduce.cuh"
#include "cuda/moe/router.h"

namespace ssmrt::cuda::moe {

// Maps `rank` to a positive integer with the same order. NaN ranks highest, as in PyTorch's sort.
__device__ __forceinline__ uint32_t rank_key(float rank) {
  if (rank != rank) return 0xffffffffu;
  const uint32_t bits = __float_as_uint(rank + 0.0f);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

__device__ __forceinline__ void score_experts(const Router& op, const float* logits, float* scores) {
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
__device__ __forceinline__ void keep_best_groups(const Router& op, float* ranks, uint32_t* strengths) {
  const int lane = threadIdx.x % 32, groups = op.groups;
  const int size = op.experts / groups;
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

// One warp routes one token. `scratch` has op.scratch_words() words of shared memory.
__device__ __forceinline__ void route_token(const Router& op, const float* logits, float* scratch,
                                            int32_t* chosen, float* weights) {
  const int lane = threadIdx.x % 32, experts = op.experts;
  float *scores = scratch, *ranks = scores + experts;
  auto* keys = reinterpret_cast<uint32_t*>(ranks);

  score_experts(op, logits, scores);
  for (int e = lane; e < experts; e += 32) {
    ranks[e] = scores[e] + (op.score_bias ? op.score_bias[e] : 0.0f);
  }
  __syncwarp();
  if (op.groups > 1) keep_best_groups(op, ranks, keys + experts);
  __syncwarp();
  for (int e = lane; e < experts; e += 32) keys[e] = rank_key(ranks[e]);

  float total = 0;
  for (int rank = 0; rank < op.top_k; ++rank) {
    const int expert = take_best(keys, experts);
    total += scores[expert];
    if (rank % 32 == lane) chosen[rank] = expert, weights[rank] = scores[expert];
  }
  const float factor = op.normalize ? op.scale / (total + 1e-20f) : op.scale;
  for (int rank = lane; rank < op.top_k; rank += 32) weights[rank] *= factor;
}

}  // namespace ssmrt::cuda::moe
