#include "cuda/scan/backward/sums.cuh"

namespace ssmrt::cuda::backward {
namespace {

constexpr int kMostThreads = 1024;

// x runs along the elements and y across the copies.
__global__ void __launch_bounds__(kMostThreads)
    reduce_partial_sums(PartialSums sums, int64_t rows) {
  __shared__ float shares[kMostThreads];
  const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  float sum = 0;
  if (i < sums.size) {
#pragma unroll 8
    for (int64_t copy = threadIdx.y; copy < sums.count; copy += blockDim.y) sum += sums[copy][i];
  }
  shares[threadIdx.y * blockDim.x + threadIdx.x] = sum;
  __syncthreads();
  if (i >= sums.size || threadIdx.y > 0) return;
  for (int y = 1; y < blockDim.y; ++y) sum += shares[y * blockDim.x + threadIdx.x];
  const int64_t columns = sums.size / rows;
  sums.total[rows == 1 ? i : i % columns * rows + i / columns] = sum;
}

}  // namespace

void reduce(const PartialSums& sums, const Context& context, int64_t rows) {
  if (!sums.total || (sums.copies == sums.total && sums.count == 1)) return;
  const dim3 block = sums.count > 32 ? dim3(32, kMostThreads / 32) : dim3(256);
  launch(reduce_partial_sums, ceil_div(sums.size, block.x), block, 0, context, sums, rows);
}

}  // namespace ssmrt::cuda::backward
