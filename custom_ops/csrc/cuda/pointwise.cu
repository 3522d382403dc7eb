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
  const int64_t x_row = map.x_rows ? map.x_rows[row] : row;
  if (map.other.data && map.other.type == map.x.type) {  // both loads are then in flight together
    with_type(map.x.type, [&](auto type) {
      load_floats(element<decltype(type)>(map.x, x_row, column), values);
      load_floats(element<decltype(type)>(map.other, row, column), others);
    });
  } else {
    read(map.x, x_row, column, values);
    read(map.other, row, column, others);
  }
  // The commonest functions are chosen once, and not for each element.
  const auto apply = [&](Function function) {
    const Epilogue epilogue{function, map.epilogue.scale, map.epilogue.combine};
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = evaluate(epilogue, values[i], others[i]);
  };
  if (map.epilogue.function == Function::kNone) {
    apply(Function::kNone);
  } else if (map.epilogue.function == Function::kSilu) {
    apply(Function::kSilu);
  } else if (map.epilogue.function == Function::kRelu2) {
    apply(Function::kRelu2);
  } else {
    apply(map.epilogue.function);
  }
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
