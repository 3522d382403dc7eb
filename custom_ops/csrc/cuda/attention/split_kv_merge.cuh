// Joins what the splits of a pass found. A block takes one row, with a thread for each column.
#pragma once

#include <cmath>

#include "cuda/arch/math.cuh"
#include "cuda/arch/warp_reduce.cuh"
#include "cuda/attention/pass.cuh"

namespace ssmrt::cuda::attention {

// blockIdx.x is as in the pass and blockIdx.y is the row. blockDim.x is the padded head size.
static __global__ void merge_splits(const Problem problem, const Pass pass) {
  const int row = blockIdx.y, column = threadIdx.x;
  QueryTile tile;
  if (!pass.find(problem, 0, tile) || tile.splits == 1 || row >= tile.rows) return;

  const float2* weights = pass.partial_weights + pass.partial(row, 0);
  const float* means = pass.partial_means + pass.partial(row, 0) * blockDim.x + column;
  float top = -INFINITY;
  for (int split = column % 32; split < tile.splits; split += 32) {
    top = fmaxf(top, weights[split].x);
  }
  top = warp_max(top);
  if (top == -INFINITY) top = 0;

  float sum = 0, total = 0;
#pragma unroll 8
  for (int split = 0; split < tile.splits; ++split) {
    const float weight = weights[split].y * approx_exp2((weights[split].x - top) * kLog2E);
    sum = fmaf(weight, means[split * blockDim.x], sum);
    total += weight;
  }
  if (column < problem.value_dim) {
    write(problem.type, problem.y, tile.y_offset(problem, row) + column,
          total == 0 ? 0.0f : sum * approx_reciprocal(total));
  }
}

}  // namespace ssmrt::cuda::attention
