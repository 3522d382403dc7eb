// Max and average pooling. A thread owns eight channels of one output pixel, or one channel where
// they are not aligned. Overlapping windows are read again from the caches.
#include "cuda/arch/fast_divmod.cuh"
#include "cuda/arch/pdl.cuh"
#include "cuda/module/access.cuh"
#include "cuda/module/functions.cuh"
#include "cuda/module/kernels.h"
#include "ops/module/pool.h"

namespace ssmrt::cuda {
namespace {

constexpr int kThreads = 256;

struct Outputs {
  FastDivmod vectors, columns, rows;
};

// How many taps of the window that starts at `first` lie in [-before, input + after).
template <class Margins>
__device__ __forceinline__ int counted_taps(const Window& window, int64_t first,
                                            const Margins& margins) {
  int count = 0;
#pragma unroll 1
  for (int64_t tap = 0, at = first; tap < window.taps; ++tap, at += window.dilation) {
    count += at >= -margins.before && at < window.input + margins.after;
  }
  return count;
}

template <int kCount>
__global__ void __launch_bounds__(kThreads)
    pool_windows(const __grid_constant__ Pool op, const Outputs outputs) {
  pdl_launch_dependents();
  int image = blockIdx.x * kThreads + threadIdx.x;
  const int channel = outputs.vectors.divmod(image) * kCount;
  const int column = outputs.columns.divmod(image), row = outputs.rows.divmod(image);
  const int64_t top = row * op.rows.stride - op.rows.pad;
  const int64_t left = column * op.columns.stride - op.columns.pad;
  float results[kCount];
#pragma unroll
  for (float& result : results) result = op.is_max ? -INFINITY : 0;
  pdl_wait();
  if (image >= op.batch) return;
#pragma unroll 1
  for (int64_t i = 0, y = top; i < op.rows.taps; ++i, y += op.rows.dilation) {
    if (y < 0 || y >= op.rows.input) continue;
    const int64_t start = image * op.x.strides[0] + y * op.x.strides[1] + channel;
#pragma unroll 1
    for (int64_t j = 0, x = left; j < op.columns.taps; ++j, x += op.columns.dilation) {
      if (x < 0 || x >= op.columns.input) continue;
      float values[kCount];
      read(op.x, start + x * op.x.strides[2], values);
#pragma unroll
      for (int c = 0; c < kCount; ++c) {
        results[c] = op.is_max ? max_or_nan(results[c], values[c]) : results[c] + values[c];
      }
    }
  }
  if (!op.is_max) {
    const float scale = 1.0f / (counted_taps(op.rows, top, op.counted_rows) *
                                counted_taps(op.columns, left, op.counted_columns));
#pragma unroll
    for (float& result : results) result *= scale;
  }
  write(op.y, image * op.y.strides[0] + row * op.y.strides[1] + column * op.y.strides[2] + channel,
        results);
}

}  // namespace

void run(const Pool& pool, const Context& context) {
  const Window &rows = pool.rows, &columns = pool.columns;
  const bool is_wide =
      comes_in_vectors(pool.x, {pool.batch, rows.input, columns.input, pool.channels}, 8) &&
      comes_in_vectors(pool.y, {pool.batch, rows.output, columns.output, pool.channels}, 8);
  const int64_t vectors = pool.channels / (is_wide ? 8 : 1);
  const int threads = narrow(pool.batch * rows.output * columns.output * vectors);
  launch_pdl(is_wide ? pool_windows<8> : pool_windows<1>, ceil_div(threads, kThreads), kThreads, 0,
             context, pool,
             Outputs{FastDivmod(vectors), FastDivmod(columns.output), FastDivmod(rows.output)});
}

}  // namespace ssmrt::cuda
