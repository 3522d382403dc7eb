// Elementwise steps of a compiled graph. A thread owns four neighbouring elements, or one where the
// rows are not aligned. Memory bandwidth bounds the kernel, so it chooses types at run time.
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
  const int64_t column = (int64_t{blockIdx.x % blocks_in_row} * kThreads + threadIdx.x) * kCount;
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
  const bool in_fours = map.width % 4 == 0 && rows_start_at(4, map.x) &&
                        rows_start_at(4, map.other) && rows_start_at(4, map.y);
  const int64_t blocks_in_row = ceil_div(map.width, in_fours ? 4 * kThreads : kThreads);
  launch_pdl(in_fours ? pointwise<4> : pointwise<1>, map.rows * blocks_in_row, kThreads, 0, context,
             map, static_cast<unsigned>(blocks_in_row));
}

}  // namespace ssmrt::cuda
