// Layer normalisation. A power of two of threads share a row, and each keeps three vectors of it in
// registers, which fills every lane at widths such as 96, 384 and 768. The weight and the bias wait
// in shared memory from before the previous kernel ends. Rows that are unaligned or very wide are
// read three times by a general kernel.
#include "cuda/arch/pdl.cuh"
#include "cuda/arch/warp_reduce.cuh"
#include "cuda/module/access.cuh"
#include "cuda/module/functions.cuh"
#include "cuda/module/kernels.h"
#include "ops/module/layer_norm.h"

namespace ssmrt::cuda {
namespace {

constexpr int kThreads = 256, kVectors = 3;

// The sum over each run of `lanes` threads, in all of them. The whole block must call it.
__device__ __forceinline__ float row_sum(float u, int lanes, float (&of_warps)[kThreads / 32]) {
  u = warp_sum(u, lanes);
  if (lanes <= 32) return u;
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = u;
  __syncthreads();
  const int warps = lanes / 32;
  return warp_sum(of_warps[(threadIdx.x / 32 & -warps) + (threadIdx.x & (warps - 1))], warps);
}

// The two functions are rare, and each is long when it is written out for every value.
__device__ __noinline__ float4 activate_four(Function function, float4 u) {
  float values[] = {u.x, u.y, u.z, u.w};
  activate(function, values);
  return {values[0], values[1], values[2], values[3]};
}

__device__ __forceinline__ void activate_eight(Function function, float (&values)[8]) {
  if (function == Function::kNone) return;
#pragma unroll
  for (int i = 0; i < 8; i += 4) {
    const float4 u =
        activate_four(function, {values[i], values[i + 1], values[i + 2], values[i + 3]});
    values[i] = u.x, values[i + 1] = u.y, values[i + 2] = u.z, values[i + 3] = u.w;
  }
}

// With a type T, the norm has nothing but x and y, both of that type. That halves its registers.
template <class T>
__device__ __forceinline__ LayerNorm specialize(LayerNorm norm) {
  if constexpr (!std::is_void_v<T>) {
    norm.x.type = norm.y.type = sizeof(T) == 4 ? DType::kFloat32
                                : kIsHalf<T>   ? DType::kFloat16
                                               : DType::kBFloat16;
    norm.residual = norm.sum = norm.gate = {};
    norm.function = Function::kNone;
  }
  return norm;
}

template <class T>
__global__ void __launch_bounds__(kThreads, std::is_void_v<T> ? 3 : 5)
    layer_norm(const __grid_constant__ LayerNorm given, int lane_bits, float inverse_width) {
  const LayerNorm norm = specialize<T>(given);
  __shared__ float of_warps[2][kThreads / 32];
  pdl_launch_dependents();
  const int width = norm.width, lanes = 1 << lane_bits;
  float *weight = reinterpret_cast<float*>(shared_memory()), *bias = weight + width;
#pragma unroll 4
  for (int i = threadIdx.x; i < width; i += blockDim.x) {
    weight[i] = norm.weight ? norm.weight[i] : 1.0f;
    bias[i] = norm.bias ? norm.bias[i] : 0.0f;
  }
  const int64_t row = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) >> lane_bits;
  const int end = row < norm.rows ? width : 0;
  const auto each_vector = [&](auto visit) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const int column = 8 * ((threadIdx.x & (lanes - 1)) + v * lanes);
      if (column < end) visit(v, column);
    }
  };
  const auto load = [&](const Operand& matrix, Stored<8>(&stored)[kVectors]) {
    if (!matrix.data) return;
    each_vector([&](int v, int column) {
      stored[v].load(matrix.data, matrix.type, row * matrix.stride + column);
    });
  };
  __syncthreads();
  pdl_wait();

  Stored<8> x[kVectors], other[kVectors];
  load(norm.x, x);
  load(norm.residual, other);
  float values[kVectors][8], sum = 0, squares = 0;
  each_vector([&](int v, int column) {
    x[v].upcast(norm.x.type, values[v]);
    if (norm.residual.data) {
      float residual[8];
      other[v].upcast(norm.residual.type, residual);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[v][i] += residual[i];
    }
    if (norm.sum.data) write(norm.sum, row, column, values[v]);
#pragma unroll
    for (float value : values[v]) sum += value;
  });
  load(norm.gate, other);
  const float mean = norm.subtracts_mean ? row_sum(sum, lanes, of_warps[0]) * inverse_width : 0;
  each_vector([&](int v, int) {
#pragma unroll
    for (float& value : values[v]) value -= mean, squares = fmaf(value, value, squares);
  });
  const float scale = rsqrtf(fmaf(row_sum(squares, lanes, of_warps[1]), inverse_width, norm.eps));
  each_vector([&](int v, int column) {
    float factors[8], shifts[8];
    load_floats(weight + column, factors);
    load_floats(bias + column, shifts);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[v][i] = fmaf(values[v][i] * scale, factors[i], shifts[i]);
    activate_eight(norm.function, values[v]);
    if (norm.gate.data) {
      other[v].upcast(norm.gate.type, factors);
      activate_eight(norm.gate_function, factors);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[v][i] *= factors[i];
    }
    write(norm.y, row, column, values[v]);
  });
}

__global__ void __launch_bounds__(kThreads)
    layer_norm_general(const __grid_constant__ LayerNorm norm, int lane_bits, float inverse_width) {
  __shared__ float of_warps[2][kThreads / 32];
  pdl_launch_dependents();
  const int lanes = 1 << lane_bits;
  const int64_t row = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) >> lane_bits;
  const auto each_value = [&](auto visit) {
    if (row >= norm.rows) return;
#pragma unroll 1
    for (int64_t column = threadIdx.x & (lanes - 1); column < norm.width; column += lanes) {
      float x[1] = {}, residual[1] = {};
      read(norm.x, row, column, x);
      read(norm.residual, row, column, residual);
      visit(column, x[0] + residual[0]);
    }
  };
  pdl_wait();
  float sum = 0, squares = 0, mean = 0;
  if (norm.subtracts_mean) {
    each_value([&](int64_t, float value) { sum += value; });
    mean = row_sum(sum, lanes, of_warps[0]) * inverse_width;
  }
  each_value([&](int64_t, float value) { squares = fmaf(value - mean, value - mean, squares); });
  const float scale = rsqrtf(fmaf(row_sum(squares, lanes, of_warps[1]), inverse_width, norm.eps));
  each_value([&](int64_t column, float value) {
    float gate[1] = {};
    read(norm.gate, row, column, gate);
    if (norm.sum.data) write(norm.sum, row, column, {value});
    value = fmaf((value - mean) * scale, norm.weight ? norm.weight[column] : 1.0f,
                 norm.bias ? norm.bias[column] : 0.0f);
    value = evaluate(norm.function, value);
    if (norm.gate.data) value *= evaluate(norm.gate_function, gate[0]);
    write(norm.y, row, column, {value});
  });
}

bool fits_registers(const LayerNorm& norm) {
  for (const Operand& matrix : {norm.x, norm.y, norm.residual, norm.sum, norm.gate}) {
    if (matrix.data && !rows_start_at(16 / size_of(matrix.type), matrix)) return false;
  }
  return norm.width % 8 == 0 && norm.width <= 8 * kVectors * kThreads;
}

}  // namespace

void run(const LayerNorm& norm, const Context& context) {
  const bool fits = fits_registers(norm);
  // Few rows are bound by latency, so they get more threads and smaller blocks.
  const bool is_small = norm.rows * norm.width < 2048 * context.device().sm_count;
  int64_t wanted = ceil_div(norm.width, fits ? 8 * kVectors : 4);
  if (is_small) wanted = std::max(wanted, std::min<int64_t>(32, norm.width / 8));
  int lane_bits = 0;
  while (1 << lane_bits < std::min<int64_t>(wanted, kThreads)) ++lane_bits;
  const int threads = std::max(1 << lane_bits, is_small ? 128 : kThreads);
  auto kernel = fits ? layer_norm<void> : layer_norm_general;
  if (fits && norm.x.type == norm.y.type && !norm.residual.data && !norm.sum.data &&
      !norm.gate.data && norm.function == Function::kNone) {
    with_type(norm.x.type, [&](auto t) { kernel = layer_norm<decltype(t)>; });
  }
  launch_pdl(kernel, ceil_div(norm.rows << lane_bits, threads), threads,
             fits ? 2 * norm.width * sizeof(float) : 0, context, norm, lane_bits,
             1.0f / norm.width);
}

}  // namespace ssmrt::cuda
