// The chunked scan on tensor cores, for every card and for fp16 and bf16.
//
// A block of four warps owns 64 channels of a head over one segment, with the state in registers.
// It takes chunks of 64 rows, and loads the next one into the other half of shared memory
// meanwhile. Two blocks share an SM where they fit. Latency bounds the kernel, as each warp does
// every job. A state beyond 128 leaves no room to load ahead.
#pragma once

#include "cuda/scan/chunked_sm80/job.cuh"

namespace ssmrt::cuda {

template <class Op, class T, int kSlabs, bool kWgmma, bool kOutputs>
__device__ __forceinline__ void mainloop(const Op& op, const ChunkJob<Op, kOutputs>& job) {
  using R = Recurrence<Op>;
  static_assert(R::kRotary == R::kTrapezoid && R::kRotary == R::kMimo && R::kMimo == R::kHeadNorm);
  auto& memory = ChunkMemory<T, kSlabs>::shared();
  const ChunkWork& work = job.work;
  const int tokens = kChunkRows >> rank_shift_of(op);
  const bool weighs = threadIdx.x < 32;  // warp 0 has the smallest share of the triangle M
  ChunkLoader<Op, T, kSlabs> loader(op, work);
  ChunkEpilogue<Op, T> output(op, work, rank_shift_of(op), threadIdx.x / 32);
  ChunkWeigher<Op, T> weigher(op, work, memory.steps);
  RotaryOf<Op, T> rotary(op, work, memory.rotation);
  constexpr bool kLoadsAhead = ChunkMemory<T, kSlabs>::kBuffers > 1;
  const auto fetch_tiles = [&](int at, int stage) {
    loader.fetch_x(at, memory.tiles_of(stage));
    loader.template fetch_projections<kOutputs>(at, memory.tiles_of(stage));
    loader.template prefetch_inputs<kOutputs>(at + tokens);
  };
  const auto fetch = [&](int at, int stage) {
    weigher.fetch(at);  // first, or it would queue behind the copies
    if (kLoadsAhead && at < work.length) fetch_tiles(at, stage);
  };

  fetch(0, 0);
  if constexpr (R::kRotary) {
    rotary.fetch(0);
    rotary.load_biases();
    job.load_angles(memory.rotation.angle);
  }
  if constexpr (kOutputs && R::kHeadNorm) memory.factors.load(op, work.head);
  ChunkGemms<Op, T, kSlabs, kWgmma> gemms(op, work, memory.mix);
  job.template load_state<T>(gemms.state);
  weigher.discretize(0);
  if constexpr (R::kTrapezoid) __syncthreads();
  if (weighs) weigher.weigh(memory.weights[0]);

  float log2_decay = 0;
  int stage = 0;
  for (int at = 0;; at += tokens, stage ^= 1) {
    cp_async_wait();
    if constexpr (!R::kRotary) TileMma<T, kWgmma>::fence_shared();
    __syncthreads();
    stage = __shfl_sync(kFullMask, stage, 0);  // keeps addresses in uniform registers
    if (kOutputs && at > 0) output.write(at - tokens, memory.tiles_of(stage ^ 1).x, memory.factors);
    if (at >= work.length) break;
    fetch(at + tokens, stage ^ 1);
    if constexpr (!kLoadsAhead) {
      fetch_tiles(at, stage);
      cp_async_wait();
      TileMma<T, kWgmma>::fence_shared();
      __syncthreads();
    }
    if constexpr (R::kRotary) {
      rotary.template rotate<kOutputs>(at, memory.weights[stage], memory.tiles_of(stage));
      weigher.discretize(at + tokens);
      TileMma<T, kWgmma>::fence_shared();
      rotary.fetch(at + tokens);
      __syncthreads();
    }
    const auto weigh_next = [&] {
      if (!weighs) return;
      if constexpr (!R::kRotary) weigher.discretize(at + tokens);
      weigher.weigh(memory.weights[stage ^ 1]);
    };
    if constexpr (kOutputs) {
      gemms.scan(memory.tiles_of(stage), memory.weights[stage], weigh_next,
                 [&] { output.fetch_gate(at); });
    } else {
      log2_decay += memory.weights[stage].position[kChunkRows - 1];
      gemms.advance(memory.tiles_of(stage), memory.weights[stage], weigh_next);
    }
  }

  job.store_state(gemms.state, log2_decay);
  if constexpr (R::kRotary) {
    if (job.ends_sequence()) rotary.store_small_states(job.sequence(), memory.tiles_of(stage ^ 1));
  }
  __syncthreads();
}

template <class Op, class T, int kSlabs, bool kWgmma, bool kOutputs>
__global__ void __launch_bounds__(kChunkThreads, 2)
    chunked_scan(const __grid_constant__ Op op, const __grid_constant__ ChunkedPlan plan) {
  if constexpr (!kWgmma || kCompilingForSm90) {
    ChunkJob<Op, kOutputs>::each(op, plan, [&](const ChunkJob<Op, kOutputs>& job) {
      mainloop<Op, T, kSlabs, kWgmma>(op, job);
    });
  }
}

}  // namespace ssmrt::cuda
