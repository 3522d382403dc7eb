// QuantizedEmbedding. A block gathers part of one row, and a thread dequantises one element.
#include <algorithm>

#include "cuda/kernels.h"
#include "cuda/runtime/launch.cuh"

namespace ssmrt::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) quantized_embedding(const QuantizedEmbedding op) {
  const int64_t token = blockIdx.x;
  const int id = op.ids[token], row = id % 32;
  for (int64_t column = blockIdx.y * kThreads + threadIdx.x; column < op.width;
       column += gridDim.y * kThreads) {
    const uint8_t* tile = op.weight.tile(id / 32, column / 32);
    const uint8_t* integers = tile + QuantizedMatrix::kScaleBytes + 4 * row + column % 4;
    const int group = column % 32 / 4;
    const int integer = op.weight.bits == 8
                            ? static_cast<int8_t>(integers[128 * group])
                            : (integers[128 * (group % 4)] >> (group / 4 * 4) & 15) - 8;
    const float scale = unpack<__half>(tile[2 * row] | tile[2 * row + 1] << 8).x;
    op.y[token * op.width + column] = integer * scale;
  }
}

}  // namespace

void run(const QuantizedEmbedding& op, const Context& context) {
  if (op.tokens > INT32_MAX) throw InvalidArgument("the input is too large for one call: split it");
  const dim3 grid(op.tokens, std::min<int64_t>(ceil_div(op.width, kThreads), 65535));
  launch(quantized_embedding, grid, kThreads, 0, context, op);
}

}  // namespace ssmrt::cuda
