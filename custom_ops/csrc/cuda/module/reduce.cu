// Reductions and softmax along the middle axis of (outer, length, inner). A line is what one result
// is reduced from. A block takes several lines, with a power of two of threads on each, and
// neighbouring threads follow whichever axis is contiguous. Memory bandwidth bounds the kernels.
#include "cuda/arch/fast_divmod.cuh"
#include "cuda/arch/pdl.cuh"
#include "cuda/module/access.cuh"
#include "cuda/module/functions.cuh"
#include "cuda/module/kernels.h"
#include "ops/module/reduce.h"

namespace ssmrt::cuda {
namespace {

constexpr int kThreads = 256;

struct Lines {
  FastDivmod inner;  // in vectors
  int count;
  int lane_bits;  // 2^lane_bits threads share a line
  int gap_bits;   // and are 2^gap_bits threads apart

  SSMRT_INLINE int in_block() const { return kThreads >> lane_bits; }
  __device__ __forceinline__ int lane() const {
    return threadIdx.x >> gap_bits & ((1 << lane_bits) - 1);
  }
  __device__ __forceinline__ int line() const {
    return blockIdx.x * in_block() +
           (gap_bits ? threadIdx.x & (in_block() - 1) : threadIdx.x >> lane_bits);
  }
};

// A line gets as many threads as fill the GPU, and a warp reads whole sectors where it can.
Lines plan_lines(int64_t outer, int64_t length, int64_t inner, const Strided& x, int count,
                 const Device& device) {
  Lines lines{FastDivmod(inner / count), narrow(outer * inner / count)};
  const bool across = inner > 1 && std::abs(x.strides[2]) < std::abs(x.strides[1]);
  const int most = !across ? kThreads : count > 1 ? kThreads / 4 : kThreads / 16;
  const auto wants_more = [&](int64_t lanes) {
    return (!across && lanes < 32) || lanes * lines.count < 1024 * device.sm_count;
  };
  for (int lanes = 1; lanes < most && 2 * lanes < length && wants_more(lanes); lanes *= 2) {
    ++lines.lane_bits;
  }
  while (across && 1 << lines.gap_bits < lines.in_block()) ++lines.gap_bits;
  return lines;
}

// Combines the values of a line's threads, and leaves the result in all of them.
template <int kCount, class Combiner>
__device__ __forceinline__ void combine_lanes(const Lines& lines, float (&values)[kCount],
                                              Combiner combine) {
  __shared__ float partial[kCount][kThreads];
  const int first = 1 << lines.gap_bits, end = first << lines.lane_bits;
#pragma unroll 1
  for (int distance = first; distance < min(end, 32); distance *= 2) {
#pragma unroll
    for (float& value : values) value = combine(value, __shfl_xor_sync(~0u, value, distance));
  }
  const int step = max(first, 32);
  if (step >= end) return;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCount; ++i) partial[i][threadIdx.x] = values[i];
  __syncthreads();
  const int base = threadIdx.x & ~(end - step);
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = partial[i][base];
#pragma unroll 1
  for (int other = step; other < end; other += step) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = combine(values[i], partial[i][base + other]);
  }
}

// blockIdx.y takes `piece` of the length, and its results lie `piece_stride` after the last's.
template <int kCount, bool kIsSum>
__global__ void __launch_bounds__(kThreads)
    reduce_lines(const __grid_constant__ Reduce op, const Lines lines, int64_t piece,
                 int64_t piece_stride) {
  constexpr int kAhead = 4;
  pdl_launch_dependents();
  int outer = lines.line();
  const bool is_inside = outer < lines.count;
  const int inner = lines.inner.divmod(outer) * kCount, lanes = 1 << lines.lane_bits;
  const int64_t start = outer * op.x.strides[0] + inner * op.x.strides[2];
  const int64_t end = is_inside ? min(op.length, (blockIdx.y + 1) * piece) : 0;
  const float sign = op.reduction == Reduction::kMin ? -1 : 1;  // min(x) is -max(-x)
  const auto combine = [](float a, float b) { return kIsSum ? a + b : max_or_nan(a, b); };
  float results[kCount];
#pragma unroll
  for (float& result : results) result = kIsSum ? 0 : -INFINITY;
  pdl_wait();
#pragma unroll 1
  for (int64_t at = blockIdx.y * piece + lines.lane(); at < end; at += kAhead * lanes) {
    Stored<kCount> stored[kAhead];
#pragma unroll
    for (int j = 0; j < kAhead; ++j) {
      const int64_t next = at + j * lanes;
      if (next < end) stored[j].load(op.x.data, op.x.type, start + next * op.x.strides[1]);
    }
#pragma unroll
    for (int j = 0; j < kAhead; ++j) {
      if (at + j * lanes >= end) break;
      float values[kCount];
      stored[j].upcast(op.x.type, values);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const float factor = op.reduction == Reduction::kSumOfSquares ? values[i] : sign;
        results[i] = combine(results[i], values[i] * factor);
      }
    }
  }
  combine_lanes(lines, results, combine);
  if (!is_inside || lines.lane()) return;
#pragma unroll
  for (float& result : results) result *= sign * op.scale;
  write(op.y, outer * op.y.strides[0] + inner * op.y.strides[1] + blockIdx.y * piece_stride,
        results);
}

// The second and third readings of a line come from the caches.
__global__ void __launch_bounds__(kThreads)
    softmax_lines(const __grid_constant__ Softmax op, const Lines lines) {
  pdl_launch_dependents();
  int outer = lines.line();
  const int64_t end = outer < lines.count ? op.length : 0;
  const int inner = lines.inner.divmod(outer);
  const auto each_value = [&](auto visit) {
    with_type(op.x.type, [&](auto t) {
      const auto* x = static_cast<const decltype(t)*>(op.x.data) + outer * op.x.strides[0] +
                      inner * op.x.strides[2];
#pragma unroll 2
      for (int64_t at = lines.lane(); at < end; at += 1 << lines.lane_bits) {
        visit(at, to_float(x[at * op.x.strides[1]]));
      }
    });
  };
  pdl_wait();
  float most[1] = {-INFINITY}, sum[1] = {};
  each_value([&](int64_t, float value) { most[0] = fmaxf(most[0], value); });
  combine_lanes(lines, most, [](float a, float b) { return fmaxf(a, b); });
  each_value([&](int64_t, float value) { sum[0] += __expf(value - most[0]); });
  combine_lanes(lines, sum, [](float a, float b) { return a + b; });
  const float total = op.is_log ? logf(sum[0]) : 1 / sum[0];
  each_value([&](int64_t at, float value) {
    value -= most[0];
    write(op.y, outer * op.y.strides[0] + at * op.y.strides[1] + inner * op.y.strides[2],
          {op.is_log ? value - total : __expf(value) * total});
  });
}

}  // namespace

void run(const Reduce& reduce, const Context& context) {
  const auto [outer, length, inner, x, y, reduction, scale] = reduce;
  const bool is_sum = reduction == Reduction::kSum || reduction == Reduction::kSumOfSquares;
  const bool is_wide =
      comes_in_vectors(x, {outer, length, inner}, 8) && comes_in_vectors(y, {outer, inner}, 8);
  const auto kernel = is_wide ? (is_sum ? reduce_lines<8, true> : reduce_lines<8, false>)
                              : (is_sum ? reduce_lines<1, true> : reduce_lines<1, false>);
  const Lines lines = plan_lines(outer, length, inner, x, is_wide ? 8 : 1, context.device());
  const int64_t blocks = ceil_div(lines.count, lines.in_block());
  // A few long lines are cut into pieces, and a second launch reduces their results.
  const int64_t pieces =
      std::min(4 * context.device().sm_count / blocks, (length >> lines.lane_bits) / 8);
  if (pieces < 4) {
    return launch_pdl(kernel, blocks, kThreads, 0, context, reduce, lines, length, int64_t{0});
  }
  float* partial = context.scratch<float>(outer * pieces * inner);
  const Reduce first{outer,     length, inner, x, {partial, DType::kFloat32, {pieces * inner, 1}},
                     reduction, 1};
  launch_pdl(kernel, dim3(blocks, pieces), kThreads, 0, context, first, lines,
             ceil_div(length, pieces), inner);
  run(Reduce{outer,
             pieces,
             inner,
             {partial, DType::kFloat32, {pieces * inner, inner, 1}},
             y,
             is_sum ? Reduction::kSum : reduction,
             scale},
      context);
}

void run(const Softmax& softmax, const Context& context) {
  const Lines lines =
      plan_lines(softmax.outer, softmax.length, softmax.inner, softmax.x, 1, context.device());
  launch_pdl(softmax_lines, ceil_div(lines.count, lines.in_block()), kThreads, 0, context, softmax,
             lines);
}

}  // namespace ssmrt::cuda
