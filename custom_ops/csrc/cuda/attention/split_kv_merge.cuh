// Merges the partial outputs of split-KV. A block takes one row, with a thread for each column.
#pragma once

#include <cmath>

#include "cuda/arch/math.cuh"
#include "cuda/arch/warp_reduce.cuh"
#include "cuda/attention/tile_scheduler.cuh"

namespace ssmrt::cuda::attention {

// blockIdx.x is as in TileScheduler, and blockIdx.y is the row. blockDim.x is the padded head size.
static __global__ void split_kv_merge(const Problem problem, const TileScheduler scheduler) {
  const int row = blockIdx.y, column = threadIdx.x;
  QueryTile tile;
  if (!scheduler.start(problem, 0, tile) || tile.splits == 1 || row >= tile.rows) return;

  const float2* stats = scheduler.partial_stats + scheduler.partial(row, 0);
  const float* output = scheduler.partial_outputs + scheduler.partial(row, 0) * blockDim.x + column;
  float row_max = -INFINITY;
  for (int split = column % 32; split < tile.splits; split += 32) {
    row_max = fmaxf(row_max, stats[split].x);
  }
  row_max = warp_max(row_max);
  if (row_max == -INFINITY) row_max = 0;

  float sum = 0, total = 0;
#pragma unroll 8
  for (int split = 0; split < tile.splits; ++split) {
    const float weight = stats[split].y * approx_exp2((stats[split].x - row_max) * kLog2E);
    sum = fmaf(weight, output[split * blockDim.x], sum);
    total += weight;
  }
  if (column < problem.value_dim) {
    write(problem.type, problem.y, tile.y_offset(problem, row) + column,
          total == 0 ? 0.0f : sum * approx_reciprocal(total));
  }
}

}  // namespace ssmrt::cuda::attention
