// Resampling along one axis. A thread owns eight neighbours along the inner axis, or one where they
// are not aligned. Inputs that several outputs share are read again from the caches.
#include "cuda/arch/fast_divmod.cuh"
#include "cuda/arch/pdl.cuh"
#include "cuda/module/access.cuh"
#include "cuda/module/kernels.h"
#include "ops/module/interpolate.h"

namespace ssmrt::cuda {
namespace {

constexpr int kThreads = 256;

template <int kCount>
__global__ void __launch_bounds__(kThreads)
    interpolate_lines(const __grid_constant__ Interpolate op, FastDivmod vectors,
                      FastDivmod outputs) {
  pdl_launch_dependents();
  int outer = blockIdx.x * kThreads + threadIdx.x;
  const int64_t inner = int64_t{vectors.divmod(outer)} * kCount;
  const int output = outputs.divmod(outer);
  float totals[kCount] = {};
  pdl_wait();
  if (outer >= op.outer) return;
  const int64_t *from = op.x.strides, *to = op.y.strides;
#pragma unroll 2
  for (int64_t at = output * op.taps; at < (output + 1) * op.taps; ++at) {
    float values[kCount];
    read(op.x, outer * from[0] + op.indices[at] * from[1] + inner * from[2], values);
#pragma unroll
    for (int i = 0; i < kCount; ++i) totals[i] += op.weights[at] * values[i];
  }
  write(op.y, outer * to[0] + output * to[1] + inner * to[2], totals);
}

}  // namespace

void run(const Interpolate& op, const Context& context) {
  const bool is_wide = comes_in_vectors(op.x, {op.outer, op.length, op.inner}, 8) &&
                       comes_in_vectors(op.y, {op.outer, op.count, op.inner}, 8);
  const int64_t vectors = op.inner / (is_wide ? 8 : 1);
  const int threads = narrow(op.outer * op.count * vectors);
  launch_pdl(is_wide ? interpolate_lines<8> : interpolate_lines<1>, ceil_div(threads, kThreads),
             kThreads, 0, context, op, FastDivmod(vectors), FastDivmod(op.count));
}

}  // namespace ssmrt::cuda
