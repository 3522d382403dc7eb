// Chooses a token's experts. A warp does so, with the scores in its registers if they fit.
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

// Replaces logits by scores.
__device__ __forceinline__ void score_experts(const Router& op, float* scores) {
  const int lane = threadIdx.x % 32, experts = op.experts;
  if (op.sigmoid) {
    for (int e = lane; e < experts; e += 32) scores[e] = 1.0f / (1.0f + expf(-scores[e]));
    return;
  }
  float top = -INFINITY, total = 0;
  for (int e = lane; e < experts; e += 32) top = fmaxf(top, scores[e]);
  top = warp_max(top);
  for (int e = lane; e < experts; e += 32) total += scores[e] = expf(scores[e] - top);
  total = warp_sum(total);
  for (int e = lane; e < experts; e += 32) scores[e] /= total;
}

// Ranks the experts outside the best groups last.
__device__ __forceinline__ void keep_best_groups(const Router& op, float* ranks,
                                                 uint32_t* strengths) {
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

// `scratch` starts with the logits.
__device__ __forceinline__ void route_in_shared(const Router& op, float* scratch, int32_t* chosen,
                                                float* weights) {
  const int lane = threadIdx.x % 32, experts = op.experts;
  float *scores = scratch, *ranks = scores + experts;
  auto* keys = reinterpret_cast<uint32_t*>(ranks);

  score_experts(op, scores);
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

// For up to 32 kOwn experts in one group, of which up to 32 are chosen.
template <int kOwn, class ReadLogits>
__device__ __forceinline__ void route_in_registers(const Router& op, ReadLogits read_logits,
                                                   int32_t* chosen, float* weights) {
  const int lane = threadIdx.x % 32;
  int experts[kOwn];
  float biases[kOwn], scores[kOwn], top = -INFINITY, total = 0;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    experts[i] = min(lane + 32 * i, op.experts - 1);
    biases[i] = op.score_bias ? op.score_bias[experts[i]] : 0.0f;
  }
  read_logits(experts, scores);
  if (op.sigmoid) {
#pragma unroll
    for (float& score : scores) score = 1.0f / (1.0f + expf(-score));
  } else {
#pragma unroll
    for (float score : scores) top = fmaxf(top, score);
    top = warp_max(top);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      scores[i] = expf(scores[i] - top);
      total += lane + 32 * i < op.experts ? scores[i] : 0;
    }
    total = 1.0f / warp_sum(total);
#pragma unroll
    for (float& score : scores) score *= total;
  }
  uint32_t keys[kOwn];
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    keys[i] = lane + 32 * i < op.experts ? rank_key(scores[i] + biases[i]) : 0;
  }

  float weight = total = 0;  // of the rank that is this lane's number
#pragma unroll 1
  for (int rank = 0; rank < op.top_k; ++rank) {
    uint32_t best = keys[0], first = lane;
    float score = scores[0];
#pragma unroll
    for (int i = 1; i < kOwn; ++i) {
      if (keys[i] > best) best = keys[i], first = lane + 32 * i, score = scores[i];
    }
    const bool leads = best == __reduce_max_sync(kFullMask, best);
    const int taken = __reduce_min_sync(kFullMask, leads ? first : 0xffffffffu);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) keys[i] = taken == lane + 32 * i ? 0 : keys[i];
    total += score = __shfl_sync(kFullMask, score, taken % 32);
    if (rank == lane) chosen[rank] = taken, weight = score;
  }
  if (lane < op.top_k)
    weights[lane] = weight * (op.normalize ? op.scale / (total + 1e-20f) : op.scale);
}

// One warp routes one token. read_logits(experts, logits) fills an array for an array of experts.
// `scratch` has op.scratch_words() words of shared memory.
template <class ReadLogits>
__device__ __forceinline__ void route_token(const Router& op, ReadLogits read_logits,
                                            float* scratch, int32_t* chosen, float* weights) {
  constexpr int kOwn = 4;
  if (op.experts <= 32 * kOwn && op.groups == 1 && op.top_k <= 32) {
    return route_in_registers<kOwn>(op, read_logits, chosen, weights);
  }
#pragma unroll 1
  for (int first = threadIdx.x % 32; first < op.experts; first += 32 * kOwn) {
    int experts[kOwn];
    float logits[kOwn];
#pragma unroll
    for (int i = 0; i < kOwn; ++i) experts[i] = min(first + 32 * i, op.experts - 1);
    read_logits(experts, logits);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (first + 32 * i < op.experts) scratch[experts[i]] = logits[i];
    }
  }
  __syncwarp();
  route_in_shared(op, scratch, chosen, weights);
}

}  // namespace ssmrt::cuda::moe
