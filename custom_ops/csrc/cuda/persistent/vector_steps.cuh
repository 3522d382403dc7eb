// The small instructions, which every block repeats for itself.
//
// A thread reads kFours vectors of four elements at once. Those past the end repeat the last one,
// so that no branch separates the loads.
#pragma once

#include "cuda/gemm/epilogue.cuh"
#include "cuda/moe/routing.cuh"
#include "cuda/persistent/mailbox.cuh"

namespace ssmrt::cuda::persistent {

__device__ __forceinline__ void run_load(int number) {
  const Transfer& op = instruction(number).transfer;
  const int64_t row = op.row ? *op.row : 0;
#pragma unroll 1
  for (int at = 4 * threadIdx.x; at < op.width; at += 4 * kConsumers) {
    float values[4] = {};
    read(op.tensor, row, at, values);
    store_floats(in_shared(op.vector) + at, values);
  }
}

__device__ __forceinline__ void run_store(int number) {
  const Transfer& op = instruction(number).transfer;
#pragma unroll 1
  for (int at = blockIdx.x * kConsumers + threadIdx.x; at < op.width;
       at += gridDim.x * kConsumers) {
    write(op.tensor, 0, at, {in_shared(op.vector)[at]});
  }
}

template <int kFours>
__device__ __forceinline__ void map_in_fours(const Map& op) {
  constexpr int kStride = 4 * kConsumers;
  const Mailbox mailbox;
  const Words x_from = op.x, other_from = op.other;
  const int width = op.width;
  const bool adds = op.epilogue.combine == Combine::kAdd;
  float* const y = in_shared(op.y);
#pragma unroll 1
  for (int first = 4 * threadIdx.x; first < width; first += kFours * kStride) {
    int at[kFours];
    float x[kFours][4], other[kFours][4] = {};
#pragma unroll
    for (int i = 0; i < kFours; ++i) at[i] = min(first + i * kStride, width - 4);
    if (other_from) mailbox.read(other_from, at, other);
    mailbox.read(x_from, at, x);
    if (other_from) {
#pragma unroll
      for (int i = 0; i < 4 * kFours; ++i) {
        float& u = x[i / 4][i % 4];
        u = adds ? u + other[i / 4][i % 4] : u * other[i / 4][i % 4];
      }
    }
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      if (first + i * kStride < width) store_floats(y + at[i], x[i]);
    }
  }
}

// The planner asks for a function and a scale, or for a combination, but never for both.
__device__ __forceinline__ void run_map(const Map& op, int warp) {
  if (128 * warp >= op.width) return;
  op.width <= 8 * kConsumers ? map_in_fours<2>(op) : map_in_fours<4>(op);
  if (op.other || op.epilogue.is_identity()) return;
#pragma unroll 1
  for (int first = 4 * threadIdx.x; first < op.width; first += 4 * kConsumers) {
#pragma unroll 1
    for (float *y = in_shared(op.y) + first, *end = y + 4; y < end; ++y) {
      *y = evaluate(op.epilogue, *y, 0);
    }
  }
}

// Writes this lane's elements of y without their divisor, and returns their sum of squares.
template <int kFours>
__device__ __forceinline__ float weigh_elements(const Norm& op, int first, int end) {
  const Mailbox mailbox;
  float squares = 0;
#pragma unroll 1
  for (; first < end; first += 128 * kFours) {
    int at[kFours];
    float weights[kFours][4], gates[kFours][4], residuals[kFours][4] = {}, x[kFours][4];
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      at[i] = min(first + 128 * i, end - 4);
      for (int e = 0; e < 4; ++e) weights[i][e] = gates[i][e] = 1;
      if (op.weight) load_floats(op.weight + at[i], weights[i]);
      if (op.residual) load_floats(in_shared(op.residual) + at[i], residuals[i]);
    }
    if (op.gate) {
      mailbox.read(op.gate, at, gates);
#pragma unroll
      for (int i = 0; i < 4 * kFours; ++i) {
        const float gate = silu(gates[i / 4][i % 4]);
        weights[i / 4][i % 4] *= gate;
        gates[i / 4][i % 4] = op.norm_before_gate ? 1 : gate;
      }
    }
    if (op.addend) {
      mailbox.read(op.addend, at, x);
#pragma unroll
      for (int i = 0; i < 4 * kFours; ++i) residuals[i / 4][i % 4] += x[i / 4][i % 4];
    }
    float *const y = in_shared(op.y), *const sum = in_shared(op.sum);
    const bool keeps_sum = static_cast<bool>(op.sum);
    mailbox.read(op.x, at, x);
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      float normed[4];
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        x[i][e] += residuals[i][e];
        normed[e] = x[i][e] * gates[i][e];
        weights[i][e] *= x[i][e];
      }
      if (i > 0 && first + 128 * i >= end) continue;
      squares += (normed[0] * normed[0] + normed[1] * normed[1]) +
                 (normed[2] * normed[2] + normed[3] * normed[3]);
      store_floats(y + at[i], weights[i]);
      if (keeps_sum) store_floats(sum + at[i], x[i]);
    }
  }
  return squares;
}

__device__ __forceinline__ float sum_of_shares(const float* shares) {
  float all[kConsumerWarps];
  load_floats(shares, all);
#pragma unroll
  for (int i = 0; i < 4; ++i) all[i] += all[4 + i] + all[8 + i];
  return (all[0] + all[1]) + (all[2] + all[3]);
}

// A warp takes one part of a group. With several parts, every warp has at most one group, and the
// parts of a group leave their shares of the mean square in a row of 12 words.
__device__ __forceinline__ void run_norm(const Norm& op, int warp) {
  const int lane = threadIdx.x % 32, parts = op.parts.value;
  const bool is_shared = parts > 1 || !op.divides;
  if (warp >= op.groups * parts) {
    if (parts > 1 && op.divides) sync_consumers();
    return;
  }
  int group = warp;
  const int part = op.parts.divmod(group);
  do {
    const int begin = group * op.group_size + part * op.part_size, first = begin + 4 * lane;
    const int end = min(begin + op.part_size, (group + 1) * op.group_size);
    float* const shares = in_shared(op.scratch) + group * kConsumerWarps;
    if (is_shared && part == 0 && lane >= parts && lane < kConsumerWarps) shares[lane] = 0;
    float squares = warp_sum(op.part_size <= 128   ? weigh_elements<1>(op, first, end)
                             : op.part_size <= 256 ? weigh_elements<2>(op, first, end)
                                                   : weigh_elements<4>(op, first, end));
    squares = fmaf(squares, op.inverse_size, part == 0 ? op.eps : 0);
    if (is_shared) {
      if (lane == 0) shares[part] = squares;
      if (!op.divides) return;
      sync_consumers();
      squares = sum_of_shares(shares);
    }
    const float factor = rsqrtf(squares);
    float* const ys = in_shared(op.y);
#pragma unroll 1
    for (int at = first; at < end; at += 128) {
      float4& y = *reinterpret_cast<float4*>(ys + at);
      y = make_float4(y.x * factor, y.y * factor, y.z * factor, y.w * factor);
    }
  } while (parts == 1 && (group += kConsumerWarps) < op.groups);
}

// The producers wait for the routes too, to know which weights to load.
__device__ __forceinline__ void run_route(int number) {
  const Route& op = instruction(number).route;
  const moe::Router router = op.router;
  const Mailbox mailbox;
  float* const routes = in_shared(op.routes);
  const auto read_logits = [&](const auto& experts, auto& logits) {
    constexpr int kCount = sizeof(logits) / sizeof(float);
    int offsets[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) offsets[i] = op.logits.offset + experts[i];
    mailbox.receive(offsets, reinterpret_cast<float (&)[kCount][1]>(logits));
  };
  moe::route_token(router, read_logits, in_shared(op.scratch), reinterpret_cast<int32_t*>(routes),
                   routes + router.top_k);
  __syncwarp();
  if (threadIdx.x == 0) {
    asm volatile("st.release.cta.shared.b32 [%0], %1;" ::"r"(shared_address(&control().routed)),
                 "r"(number + 1)
                 : "memory");
  }
}

__device__ __forceinline__ void wait_for_routes(int number) {
  for (int routed;; __nanosleep(20)) {
    asm volatile("ld.acquire.cta.shared.b32 %0, [%1];"
                 : "=r"(routed)
                 : "r"(shared_address(&control().routed))
                 : "memory");
    if (routed > number) return;
  }
}

}  // namespace ssmrt::cuda::persistent
