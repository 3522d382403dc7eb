// The tensor-core scan by four warps that do every job in turn, with loads one chunk ahead. Two
// such blocks share a multiprocessor, or one fits a small GPU's shared memory. Latency bounds it.
#pragma once

#include "cuda/scan/chunked_sm80/job.cuh"

namespace ssmrt::cuda {

template <class Op, class T, int kSlabs, bool kHopper, bool kOutputs>
__device__ __forceinline__ void loop_over_chunks(const Op& op, const ChunkJob<Op, kOutputs>& job) {
  auto& memory = ChunkMemory<T, kSlabs>::shared();
  const ChunkWork& work = job.work;
  const int tokens = kChunkRows >> rank_shift_of(op);
  const bool weighs = threadIdx.x < 32;  // warp 0 has the smallest share of the triangle M
  ChunkMover<Op, T, kSlabs> mover(op, work);
  ChunkOutput<Op, T> output(op, work, rank_shift_of(op), threadIdx.x / 32);
  ChunkWeigher<Op, T> weigher(op, work, memory.steps);
  RotatorOf<Op, T> rotator(op, work, memory.rotation);
  const auto fetch = [&](int at, int stage) {
    weigher.fetch(at);  // first, or it would queue behind the copies
    if (at >= work.length) return;
    mover.fetch_x(at, memory.tiles[stage]);
    mover.template fetch_projections<kOutputs>(at, memory.tiles[stage]);
    mover.template warm_cache<kOutputs>(at + tokens);
  };

  fetch(0, 0);
  if constexpr (kIsMamba3<Op>) {
    rotator.fetch(0);
    rotator.load_biases();
    job.start_angles(memory.rotation.angle);
    if constexpr (kOutputs) memory.factors.load(op, work.head);
  }
  ChunkAlgebra<Op, T, kSlabs, kHopper> algebra(op, work, memory.mix);
  job.template start_state<T>(algebra.state);
  weigher.store_steps(0);
  if constexpr (kIsMamba3<Op>) __syncthreads();
  if (weighs) weigher.weigh(memory.weights[0]);

  float log2_decay = 0;
  int stage = 0;
  for (int at = 0;; at += tokens, stage ^= 1) {
    cp_async_wait();
    if constexpr (!kIsMamba3<Op>) TileMma<T, kHopper>::fence_shared();
    __syncthreads();
    stage = __shfl_sync(kFullMask, stage, 0);  // lets addresses stay in uniform registers
    if (kOutputs && at > 0) output.write(at - tokens, memory.tiles[stage ^ 1].x, memory.factors);
    if (at >= work.length) break;
    fetch(at + tokens, stage ^ 1);
    if constexpr (kIsMamba3<Op>) {
      rotator.template rotate<kOutputs>(at, memory.weights[stage], memory.tiles[stage]);
      weigher.store_steps(at + tokens);
      TileMma<T, kHopper>::fence_shared();
      rotator.fetch(at + tokens);
      __syncthreads();
    }
    const auto weigh_next = [&] {
      if (!weighs) return;
      if constexpr (!kIsMamba3<Op>) weigher.store_steps(at + tokens);
      weigher.weigh(memory.weights[stage ^ 1]);
    };
    if constexpr (kOutputs) {
      algebra.scan(memory.tiles[stage], memory.weights[stage], weigh_next,
                   [&] { output.fetch_gate(at); });
    } else {
      log2_decay += memory.weights[stage].position[kChunkRows - 1];
      algebra.advance(memory.tiles[stage], memory.weights[stage], weigh_next);
    }
  }

  job.leave_state(algebra.state, log2_decay);
  if constexpr (kIsMamba3<Op>) {
    if (job.ends_sequence()) rotator.store_carried(job.sequence(), memory.tiles[stage ^ 1]);
  }
  __syncthreads();
}

template <class Op, class T, int kSlabs, bool kHopper, bool kOutputs>
__global__ void __launch_bounds__(kChunkThreads, 2)
    chunked_scan(const __grid_constant__ Op op, const __grid_constant__ ChunkedPlan plan) {
  if constexpr (!kHopper || kCompilingForSm90) {
    ChunkJob<Op, kOutputs>::each(op, plan, [&](const ChunkJob<Op, kOutputs>& job) {
      loop_over_chunks<Op, T, kSlabs, kHopper>(op, job);
    });
  }
}

}  // namespace ssmrt::cuda
