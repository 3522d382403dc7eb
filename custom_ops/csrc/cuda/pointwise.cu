// Elementwise steps of a compiled graph. A thread owns up to eight neighbouring elements, or one
// where the rows are not aligned. Memory bandwidth bounds the kernel, so it chooses types at run
// time.
#include "cuda/arch/pdl.cuh"
#include "cuda/gemm/epilogue.cuh"
#include "cuda/kernels.h"

namespace ssmrt::cuda {
namespace {

constexpr int kThreads = 256;

template <int kCount>
__global__ void __launch_bounds__(kThreads)
    pointwise(const __grid_constant__ Pointwise map, unsigned blocks_in_row) {
  const int64_t row = blockIdx.x / blocks_in_row;
  const int64_t column = (int64_t{blockIdx.x % blocks_in_row} * blockDim.x + threadIdx.x) * kCount;
  pdl_launch_dependents();
  pdl_wait();
  if (column >= map.width) return;
  float values[kCount] = {}, others[kCount] = {};
  read(map.x, map.x_rows ? map.x_rows[row] : row, column, values);
  read(map.other, row, column, others);
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = evaluate(map.epilogue, values[i], others[i]);
  write(map.y, row, column, values);
}

}  // namespace

void run(const Pointwise& map, const Context& context) {
  const auto comes_in = [&](int count) {
    return map.width % count == 0 && rows_start_at(count, map.x) &&
           rows_start_at(count, map.other) && rows_start_at(count, map.y);
  };
  // Eight keep more bytes in flight, and four spread a few rows over more SMs.
  const int count = map.rows >= 256 && comes_in(8) ? 8 : comes_in(4) ? 4 : 1;
  const int64_t blocks_in_row = ceil_div(map.width, count * kThreads);
  const int threads = round_up(ceil_div(map.width / count, blocks_in_row), 32);
  launch_pdl(count == 8   ? pointwise<8>
             : count == 4 ? pointwise<4>
                          : pointwise<1>,
             map.rows * blocks_in_row, threads, 0, context, map,
             static_cast<unsigned>(blocks_in_row));
}

}  // namespace ssmrt::cuda
