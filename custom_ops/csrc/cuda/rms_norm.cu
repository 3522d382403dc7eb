// RMSNorm. A team of threads, from one lane to a whole block, owns one group of one token and keeps
// it in registers, so that everything is read and written once. Memory bandwidth bounds it. The
// generic kernel takes groups that are too large or unaligned, and reads them for each statistic.
#include <algorithm>

#include "cuda/arch/math.cuh"
#include "cuda/arch/pdl.cuh"
#include "cuda/arch/warp_reduce.cuh"
#include "cuda/kernels.h"

namespace ssmrt::cuda {
namespace {

constexpr int kMostThreads = 1024, kVectors = 4, kWidth = 4;
constexpr int kFirstBlocks = 8;  // these prefetch the weights before pdl_wait()

// The sum over a team of blockDim.x threads: part of a warp, or the whole block. `partials` holds a
// value for each warp, and needs a barrier before it is used again.
__device__ __forceinline__ float team_sum(float u, float* partials) {
  u = warp_sum(u, blockDim.x);
  if (blockDim.x <= 32) return u;
  const int lane = threadIdx.x % 32;
  if (lane == 0) partials[threadIdx.x / 32] = u;
  __syncthreads();
  return warp_sum(lane < blockDim.x / 32 ? partials[lane] : 0);
}

__global__ void __launch_bounds__(kMostThreads)
    rms_norm_generic(const __grid_constant__ RmsNorm op) {
  __shared__ float partials[2][32];
  const int64_t groups = op.width / op.group_size;
  for (int64_t row = blockIdx.x; row < op.tokens * groups; row += gridDim.x) {
    const int64_t token = row / groups, start = row % groups * op.group_size;
    const auto total = [&](int64_t i) {
      return read(op.type, op.x, token, i) + (op.residual ? op.residual[token * op.width + i] : 0);
    };
    const auto gate = [&](int64_t i, bool before_norm) {
      return op.gate.data && before_norm != op.norm_before_gate
                 ? silu(read(op.type, op.gate, token, i))
                 : 1.0f;
    };
    const auto mean_of = [&](auto term, float* scratch) {
      float sum = 0;
#pragma unroll 1
      for (int64_t i = start + threadIdx.x; i < start + op.group_size; i += blockDim.x) {
        sum += term(total(i) * gate(i, true));
      }
      return team_sum(sum, scratch) / op.group_size;
    };
    const float mean = op.subtract_mean ? mean_of([](float u) { return u; }, partials[0]) : 0;
    const float inverse =
        rsqrtf(mean_of([&](float u) { return (u - mean) * (u - mean); }, partials[1]) + op.eps);
#pragma unroll 1
    for (int64_t i = start + threadIdx.x; i < start + op.group_size; i += blockDim.x) {
      const float sum = total(i), normed = (sum * gate(i, true) - mean) * inverse;
      const float y = fmaf(normed, op.weight ? op.weight[i] : 1, op.bias ? op.bias[i] : 0);
      write(op.type, op.y, token * op.width + i, y * gate(i, false));
      if (op.residual) op.sum[token * op.width + i] = sum;
    }
    __syncthreads();
  }
}

struct ResidentPlan {
  unsigned groups, rows;
  float inverse_size;
};

template <class T>
__global__ void __launch_bounds__(kMostThreads)
    rms_norm_resident(const __grid_constant__ RmsNorm op, ResidentPlan plan) {
  __shared__ float partials[2][32];
  // Threads past the end read the last row or vector again, so that no branch separates the loads.
  const unsigned own_row = blockIdx.x * blockDim.y + threadIdx.y, row = min(own_row, plan.rows - 1);
  const unsigned token = row / plan.groups, size = op.group_size;
  const int64_t start = row % plan.groups * op.group_size, flat = row * op.group_size;
  // visit(v, i, real) for this thread's vector v, which starts at element i of the group.
  const auto each_vector = [&](auto visit) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const unsigned i = (v * blockDim.x + threadIdx.x) * kWidth;
      visit(v, min(i, size - kWidth), i < size && own_row == row);
    }
  };
  Vector<T, kWidth> inputs[kVectors], gates[kVectors] = {};
  float values[kVectors][kWidth];
  const auto fetch = [&](auto& vectors, const Rows& rows) {
    const T* from = rows.row<T>(token) + start;
    each_vector([&](int v, unsigned i, bool) { vectors[v] = Vector<T, kWidth>::load(from + i); });
  };
  // values = combine(values, these floats).
  const auto merge = [&](const float* floats, auto combine) {
    each_vector([&](int v, unsigned i, bool) {
      float other[kWidth];
      load_floats(floats + i, other);
#pragma unroll
      for (int e = 0; e < kWidth; ++e) values[v][e] = combine(values[v][e], other[e]);
    });
  };
  const auto apply_gate = [&](int v, unsigned, bool) {
    float gate[kWidth];
    gates[v].upcast(gate);
#pragma unroll
    for (int e = 0; e < kWidth; ++e) values[v][e] *= silu(gate[e]);
  };
  const auto mean_of = [&](auto term, float* scratch) {
    float sum = 0;
    each_vector([&](int v, unsigned, bool real) {
      float part = 0;
#pragma unroll
      for (float u : values[v]) part += term(u);
      if (real) sum += part;
    });
    return team_sum(sum, scratch) * plan.inverse_size;
  };

  pdl_launch_dependents();
  if (op.weight && threadIdx.x % 8 == 0 && blockIdx.x < kFirstBlocks) {
    each_vector([&](int, unsigned i, bool) { prefetch_to_l2(op.weight + start + i); });
  }
  pdl_wait();
  fetch(inputs, op.x);
  if (op.gate.data) fetch(gates, op.gate);
  if (op.residual) {
    each_vector([&](int v, unsigned i, bool) { load_floats(op.residual + flat + i, values[v]); });
    each_vector([&](int v, unsigned i, bool real) {
      float x[kWidth];
      inputs[v].upcast(x);
#pragma unroll
      for (int e = 0; e < kWidth; ++e) values[v][e] += x[e];
      if (real) store_floats(op.sum + flat + i, values[v]);
    });
  } else {
    each_vector([&](int v, unsigned, bool) { inputs[v].upcast(values[v]); });
  }
  if (op.gate.data && !op.norm_before_gate) each_vector(apply_gate);
  if (op.subtract_mean) {
    const float mean = mean_of([](float u) { return u; }, partials[0]);
    each_vector([&](int v, unsigned, bool) {
#pragma unroll
      for (float& u : values[v]) u -= mean;
    });
  }
  const float inverse = rsqrtf(mean_of([](float u) { return u * u; }, partials[1]) + op.eps);
  each_vector([&](int v, unsigned, bool) {
#pragma unroll
    for (float& u : values[v]) u *= inverse;
  });
  if (op.weight) merge(op.weight + start, [](float u, float weight) { return u * weight; });
  if (op.bias) merge(op.bias + start, [](float u, float bias) { return u + bias; });
  if (op.gate.data && op.norm_before_gate) each_vector(apply_gate);
  T* y = static_cast<T*>(op.y) + flat;
  each_vector([&](int v, unsigned i, bool real) {
    if (real) store_floats(y + i, values[v]);
  });
}

int64_t rows_of(const RmsNorm& op) { return op.tokens * (op.width / op.group_size); }

std::optional<Declined> resident_declines(const RmsNorm& op, const Context&) {
  if (op.group_size % kWidth) return Declined::kShape;
  if (op.group_size > kMostThreads * kVectors * kWidth || rows_of(op) > INT32_MAX) {
    return Declined::kTooLarge;
  }
  const size_t vector = kWidth * size_of(op.type);
  if (!rows_aligned(vector, op.type, op.x, op.gate) || !aligned(vector, op.y) ||
      !aligned(16, op.weight, op.bias, op.residual, op.sum)) {
    return Declined::kAlignment;
  }
  return std::nullopt;
}

void run_resident(const RmsNorm& op, const Context& context) {
  unsigned team = 1;
  while (team * kVectors * kWidth < op.group_size) team += std::min(team, 32u);
  const dim3 block(team, team <= 32 ? 128 / team : 1);
  const ResidentPlan plan = {static_cast<unsigned>(op.width / op.group_size),
                             static_cast<unsigned>(rows_of(op)), 1.0f / op.group_size};
  with_type(op.type, [&](auto type) {
    launch_pdl(rms_norm_resident<decltype(type)>, ceil_div(plan.rows, block.y), block, 0, context,
               op, plan);
  });
}

void run_general(const RmsNorm& op, const Context& context) {
  const int64_t threads = std::min<int64_t>(round_up(ceil_div(op.group_size, 4), 32), kMostThreads);
  launch(rms_norm_generic, std::min<int64_t>(rows_of(op), INT32_MAX), threads, 0, context, op);
}

constexpr Candidate<RmsNorm, Context> kCandidates[] = {
    {"resident", run_resident, resident_declines},
    {"general", run_general},
};

}  // namespace

void run(const RmsNorm& op, const Context& context) { run_best(kCandidates, op, context); }

}  // namespace ssmrt::cuda
