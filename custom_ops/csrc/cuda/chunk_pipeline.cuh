// The Mamba-2 tensor-core scan as a pipeline of warpgroups, for Hopper and a state of up to 128.
// One block has a multiprocessor to itself. In tick i, which ends in a barrier of the whole block:
//
//   warpgroup 0  scans chunk i, and does nothing else
//             1  writes out chunk i - 1, and refills its stage with x of chunk i + 2
//             2  fetches B and C of chunk i + 2, and makes the weights of chunk i + 1
//
// A copy starts in one tick and is awaited in the next. The latency of warpgroup 0 bounds it.
// Mamba-3, with its rotation in a fourth warpgroup, was no faster this way on an H100.
#pragma once

#include "cuda/chunk_job.cuh"

namespace ssmrt::cuda {

template <class T>
class ChunkPipeline {
 public:
  static constexpr int kLead = 2, kStages = kLead + 1, kThreads = 3 * kChunkThreads;
  // Registers of a thread in warpgroup 0, and in the others. They add up to the block's.
  static constexpr int kScanRegisters = 232, kOtherRegisters = 136;
  using Memory = ChunkMemory<T, 2, kStages>;

  __device__ __forceinline__ ChunkPipeline(const SsdScan& op, const ChunkJob<SsdScan, true>& job)
      : op_(op),
        job_(job),
        memory_(Memory::shared()),
        chunks_((job.work.length + at(1) - 1) >> (6 - rank_shift_of(op))) {
    static_assert(kChunkRows == 1 << 6);
  }

  __device__ __forceinline__ void scan() const {
    ChunkAlgebra<SsdScan, T, 2, kCompilingForHopper> algebra(op_, job_.work, memory_.mix);
    job_.template start_state<T>(algebra.state);
    for (int i = -kLead; i < 0; ++i) end_tick();
    for (int i = 0; i < chunks_; ++i) {
      const int stage = __shfl_sync(kWholeWarp, i % kStages, 0);  // into a uniform register
      algebra.scan(memory_.tiles[stage], memory_.weights[stage], [] {}, [] {});
      end_tick();
    }
    job_.leave_state(algebra.state);
    end_tick();
  }

  __device__ __forceinline__ void move_channels() const {
    ChunkMover<SsdScan, T, 2> mover(op_, job_.work);
    each_tick([&](int i) {
      wait_copies();
      if (exists(i - 1)) mover.write(at(i - 1), tiles(i - 1).x, memory_.factors);
      if (exists(i + kLead)) mover.fetch_x(at(i + kLead), tiles(i + kLead));
      mover.template warm_cache<true>(at(i + kLead + 1));
      mover.fetch_gate(at(exists(i) ? i : chunks_));
    });
  }

  __device__ __forceinline__ void prepare() const {
    ChunkMover<SsdScan, T, 2> mover(op_, job_.work);
    ChunkWeigher<SsdScan, T> weigher(op_, job_.work, memory_.steps);
    each_tick([&](int i) {
      if (const int next = i + kLead - 1; exists(next)) {
        weigher.store_steps(at(next));
        if (chunk_thread() < 32) weigher.weigh(weights(next));
      }
      wait_copies();
      TileProducts<T, kCompilingForHopper>::publish();
      weigher.fetch(at(i + kLead));
      if (exists(i + kLead))
        mover.template fetch_projections<true>(at(i + kLead), tiles(i + kLead));
    });
  }

 private:
  __device__ __forceinline__ bool exists(int chunk) const { return 0 <= chunk && chunk < chunks_; }
  __device__ __forceinline__ int at(int chunk) const {
    return chunk * (kChunkRows >> rank_shift_of(op_));
  }
  __device__ __forceinline__ ChunkTiles<2>& tiles(unsigned chunk) const {
    return memory_.tiles[chunk % kStages];
  }
  __device__ __forceinline__ ChunkWeights& weights(unsigned chunk) const {
    return memory_.weights[chunk % kStages];
  }
  static __device__ __forceinline__ void end_tick() { synchronize(0, kThreads); }

  template <class Tick>
  __device__ __forceinline__ void each_tick(Tick tick) const {
#pragma unroll 1
    for (int i = -kLead; i <= chunks_; ++i) {
      tick(i);
      end_tick();
    }
  }

  const SsdScan& op_;
  const ChunkJob<SsdScan, true>& job_;
  Memory& memory_;
  int chunks_;
};

template <class T>
__global__ void __launch_bounds__(ChunkPipeline<T>::kThreads, 1)
    pipelined_scan(const __grid_constant__ SsdScan op, const __grid_constant__ ChunkedPlan plan) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Pipeline = ChunkPipeline<T>;
  using Job = ChunkJob<SsdScan, true>;
  const int warpgroup = __shfl_sync(kWholeWarp, threadIdx.x / kChunkThreads, 0);
  if (warpgroup == 0) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Pipeline::kScanRegisters));
    Job::each(op, plan, [&](const Job& job) { Pipeline(op, job).scan(); });
  } else if (warpgroup == 1) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Pipeline::kOtherRegisters));
    Job::each(op, plan, [&](const Job& job) { Pipeline(op, job).move_channels(); });
  } else if (warpgroup == 2) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Pipeline::kOtherRegisters));
    Job::each(op, plan, [&](const Job& job) { Pipeline(op, job).prepare(); });
  }
#endif
}

}  // namespace ssmrt::cuda
