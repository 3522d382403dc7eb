// Sorts the choices by expert, and divides each expert's rows into groups for a grouped GEMM.
//
// A block places 1024 choices. It first counts all the choices for itself, so that no block waits
// for another and no counter in global memory is contended. The order of an expert's rows varies
// from run to run, but no result depends on it.
#pragma once

#include "cuda/arch/pdl.cuh"
#include "cuda/gemm/grouped.cuh"
#include "ops/moe.h"

namespace ssmrt::cuda::moe {

inline constexpr int kSortThreads = 1024;
static_assert(kSortThreads >= Moe::kMaxExperts, "each expert needs a thread");

// A choice is one of a token's top_k experts, and is numbered token * top_k + its rank.
struct Routes {
  int32_t* experts;  // of each choice
  float* weights;    // of each choice
  int32_t* rows;     // where each choice is sorted to. If this is null, a choice is a row
  int32_t* sources;  // the token of each row
  ExpertGroup* groups;
};

struct Sorting {
  int choices, experts, max_groups;
  FastDivmod top_k, group_size;
};

// An expert's groups are about equal, and all but the last have a multiple of 16 rows.
struct Division {
  int groups, rows;
};

__device__ __forceinline__ Division divide(int count, const FastDivmod& most) {
  const int groups = most.quotient(count + most.value() - 1);
  return {groups, groups ? ((count + groups - 1) / groups + 15) / 16 * 16 : 0};
}

// Lists the largest groups first, so that a persistent GEMM ends with small work.
__device__ __forceinline__ void list_groups(const Sorting& sorting, ExpertGroup* groups, int count,
                                            int first_row) {
  __shared__ Division divisions[Moe::kMaxExperts];
  const int expert = threadIdx.x;
  const Division own = divisions[expert] = divide(count, sorting.group_size);
  __syncthreads();
  if (expert >= round_up(sorting.experts, 32)) return;
  int ahead = 0, total = 0;
#pragma unroll 8
  for (int other = 0; other < sorting.experts; ++other) {
    const Division theirs = divisions[other];
    ahead += theirs.rows + (other < expert) > own.rows ? theirs.groups : 0;
    total += theirs.groups;
  }
  for (int i = 0; i < own.groups; ++i) {
    groups[ahead + i] = {expert, first_row + i * own.rows, min(own.rows, count - i * own.rows)};
  }
  for (int i = total + expert; i < sorting.max_groups; i += round_up(sorting.experts, 32)) {
    groups[i] = {};
  }
}

// The last block places no choices, and lists the groups.
static __global__ void __launch_bounds__(kSortThreads)
    moe_sort(const Sorting sorting, const Routes routes) {
  __shared__ int earlier[Moe::kMaxExperts], later[Moe::kMaxExperts], warp_counts[32];
  const int expert = threadIdx.x, lane = threadIdx.x % 32, first = blockIdx.x * kSortThreads;
  earlier[expert] = later[expert] = 0;
  __syncthreads();
  pdl_launch_dependents();
  pdl_wait();
  const int choice = first + threadIdx.x;
  const int chosen = choice < sorting.choices ? routes.experts[choice] : 0;
  constexpr int kInFlight = 8;
  for (int base = threadIdx.x; base < sorting.choices; base += kInFlight * kSortThreads) {
    int loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      loaded[i] = routes.experts[min(base + i * kSortThreads, sorting.choices - 1)];
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int at = base + i * kSortThreads;
      if (at < sorting.choices) atomicAdd((at < first ? earlier : later) + loaded[i], 1);
    }
  }
  __syncthreads();

  const int count = earlier[expert] + later[expert], through = warp_inclusive_sum(count);
  if (lane == 31) warp_counts[expert / 32] = through;
  __syncthreads();
  const int first_row =
      __reduce_add_sync(kFullMask, lane < expert / 32 ? warp_counts[lane] : 0) + through - count;
  if (first >= sorting.choices) return list_groups(sorting, routes.groups, count, first_row);
  earlier[expert] += first_row;
  __syncthreads();
  if (choice >= sorting.choices) return;
  const int row = atomicAdd(earlier + chosen, 1);
  routes.rows[choice] = row;
  routes.sources[row] = sorting.top_k.quotient(choice);
}

}  // namespace ssmrt::cuda::moe
