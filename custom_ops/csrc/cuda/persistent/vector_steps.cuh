// The small instructions, which every block repeats for itself.
#pragma once

#include "cuda/gemm/epilogue.cuh"
#include "cuda/moe/routing.cuh"
#include "cuda/persistent/mailbox.cuh"

namespace ssmrt::cuda::persistent {

inline constexpr int kFours = 4;  // that a thread reads at once

__device__ __forceinline__ void run_load(const Transfer& op) {
  const int64_t row = op.row ? *op.row : 0;
#pragma unroll 1
  for (int at = 4 * threadIdx.x; at < op.width; at += 4 * kConsumers) {
    float values[4];
    read(op.tensor, row, at, values);
    store_floats(in_shared(op.vector) + at, values);
  }
}

__device__ __forceinline__ void run_store(const Transfer& op) {
#pragma unroll 1
  for (int at = blockIdx.x * kConsumers + threadIdx.x; at < op.width; at += gridDim.x * kConsumers) {
    write(op.tensor, 0, at, {in_shared(op.vector)[at]});
  }
}

__device__ __forceinline__ void run_map(const Map op, const Mailbox& mailbox) {
  constexpr int kStride = 4 * kConsumers;
  const Epilogue& epilogue = op.epilogue;
#pragma unroll 1
  for (int first = 4 * threadIdx.x; first < op.width; first += kFours * kStride) {
    float x[kFours][4], other[kFours][4];
    if (op.other) mailbox.read(op.other, first, kStride, op.width, other);
    mailbox.read(op.x, first, kStride, op.width, x);
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      if (first + i * kStride >= op.width) break;
#pragma unroll
      for (int e = 0; e < 4 && op.other; ++e) {
        x[i][e] = epilogue.combine == Combine::kAdd ? x[i][e] + other[i][e] : x[i][e] * other[i][e];
      }
      store_floats(in_shared(op.y) + first + i * kStride, x[i]);
    }
    if (op.other || epilogue.is_identity()) continue;  // the planner never asks for both
#pragma unroll 1
    for (int i = 0; i < 4 * kFours && first + i / 4 * kStride < op.width; ++i) {
      float& y = in_shared(op.y)[first + i / 4 * kStride + i % 4];
      y = evaluate(epilogue, y, 0);
    }
  }
}

// Writes y without its divisor, from `begin` to `end`, and returns the warp's sum of squares.
__device__ __forceinline__ float weigh_part(const Norm& op, const Mailbox& mailbox, int begin,
                                            int end) {
  float squares = 0;
#pragma unroll 1
  for (int first = begin + 4 * (threadIdx.x % 32); first < end; first += 128 * kFours) {
    float weights[kFours][4], gates[kFours][4], x[kFours][4];
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      for (float& weight : weights[i]) weight = 1;
      if (op.weight && first + 128 * i < end) load_floats(op.weight + first + 128 * i, weights[i]);
    }
    if (op.gate) {
      mailbox.read(op.gate, first, 128, end, gates);
#pragma unroll
      for (int i = 0; i < kFours; ++i) {
        if (first + 128 * i >= end) break;
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          gates[i][e] = silu(gates[i][e]);
          weights[i][e] *= gates[i][e];
        }
      }
    }
    mailbox.read(op.x, first, 128, end, x);
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      const int at = first + 128 * i;
      if (at >= end) break;
      if (op.residual) {
        float residual[4];
        load_floats(in_shared(op.residual) + at, residual);
#pragma unroll
        for (int e = 0; e < 4; ++e) x[i][e] += residual[e];
        store_floats(in_shared(op.sum) + at, x[i]);
      }
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const float normed = op.gate && !op.norm_before_gate ? x[i][e] * gates[i][e] : x[i][e];
        squares = fmaf(normed, normed, squares);
        x[i][e] *= weights[i][e];
      }
      store_floats(in_shared(op.y) + at, x[i]);
    }
  }
  return warp_sum(squares);
}

// A warp takes one part of a group. With several parts, every warp has at most one group.
__device__ __forceinline__ void run_norm(const Norm op, const Mailbox& mailbox) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, parts = op.parts.value;
  int group = warp;
  const int part = op.parts.divmod(group);
  do {
    const int begin = group * op.group_size + part * op.part_size;
    const int end = group < op.groups ? min(begin + op.part_size, (group + 1) * op.group_size) : 0;
    float squares = weigh_part(op, mailbox, begin, end);
    if (parts > 1) {
      float* shares = in_shared(op.scratch);
      if (lane == 0) shares[warp] = squares;
      sync_consumers();
      squares = 0;
#pragma unroll
      for (int i = 0; i < kConsumerWarps; ++i) {
        if (i < parts && end) squares += shares[warp - part + i];
      }
    }
    const float factor = rsqrtf(squares * op.inverse_size + op.eps);
#pragma unroll 1
    for (int at = begin + 4 * lane; at < end; at += 128) {
      float4& y = *reinterpret_cast<float4*>(in_shared(op.y) + at);
      y = make_float4(y.x * factor, y.y * factor, y.z * factor, y.w * factor);
    }
  } while ((group += kConsumerWarps) < op.groups);
}

// The producers wait for the routes too, to know which weights to load.
__device__ __forceinline__ void run_route(const Route op, const Mailbox& mailbox, int number) {
  if (threadIdx.x >= 32) return;
  const int experts = op.router.experts;
  float* logits = in_shared(op.scratch) + op.router.scratch_words();
#pragma unroll 1
  for (int first = threadIdx.x; first < experts; first += 32 * kFours) {
    int offsets[kFours];
    float values[kFours];
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      offsets[i] = first + 32 * i < experts ? op.logits.offset + first + 32 * i : -1;
    }
    mailbox.receive(offsets, values);
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      if (offsets[i] >= 0) logits[first + 32 * i] = values[i];
    }
  }
  __syncwarp();
  float* routes = in_shared(op.routes);
  moe::route_token(op.router, logits, in_shared(op.scratch), reinterpret_cast<int32_t*>(routes),
                   routes + op.router.top_k);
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
