// The selective scan for a state of up to 16. The exponentials bound it.
//
// A team is a producer warp and a few consumer warps, with 8 channels for each. It meets at a
// barrier once a stage. The consumers then scan one stage in two turns of 16 tokens, while the
// producer writes the stage before it and prepares the next.
//
// With too few channels to fill the GPU, a block has several teams, which split the time as a
// relay. Each takes every nth turn, and computes its decays and outer products on its own. Only the
// multiply-adds wait for the state from the turn before, so no work is done twice.
#pragma once

#include "cuda/scan/selective/consumer.cuh"
#include "cuda/scan/selective/producer.cuh"

namespace ssmrt::cuda::selective {

// A block is (lanes, warps): every team's consumers, and then the producers.
template <int kTeamCount, int kConsumers, int kBlockCount>
struct Tiling {
  static constexpr int kTeams = kTeamCount, kWarps = kConsumers, kBlocksOnSm = kBlockCount;
  static constexpr int kAllWarps = kTeams * (kWarps + 1);
  static constexpr bool kRelay = kTeams > 1;
};

using Solo = Tiling<1, 4, 3>;
using Relay = Tiling<4, 2, 1>;

template <class T, class Tiling>
struct TiledMemory {
  static constexpr int kStages = kIsFp32<T> ? 2 : 3;

  Stage<T, Tiling::kWarps> stages[Tiling::kTeams][kStages];
  float4 batons[Tiling::kWarps][32];
};

template <class T, class Tiling, bool kOutputs>
class Team {
 public:
  __device__ __forceinline__ Team(const DirectionalScan& op, const Job& job, int number)
      : op_(op), job_(job), number_(number), first_(job.begin + number * kTurn) {}

  __device__ __forceinline__ void produce(const Projections& projections) const {
    const Producer<T, Tiling::kWarps, kRound, kOutputs> producer(op_, projections, job_);
    pdl_wait();
#pragma unroll 1
    for (int i = 0; i < kStages - 1; ++i) producer.fetch(first_ + i * kPeriod, stage(i));
#pragma unroll 1
    for (int at = first_, slot = 0;; at += kPeriod, slot = after(slot)) {
      cp_async_wait<kStages - 2>();
      __syncwarp();
      producer.discretize(at, stage(slot));
      meet();
      auto& scanned = stage(slot > 0 ? slot - 1 : kStages - 1);
      if (kOutputs && at > first_) producer.write(at - kPeriod, scanned);
      if (at >= job_.end) break;
      producer.fetch(at + (kStages - 1) * kPeriod, scanned);
    }
  }

  __device__ __forceinline__ void consume(int warp) const {
    Consumer<T, Tiling, kOutputs> consumer(op_, job_, warp);
    const Baton baton = {&memory().batons[warp][threadIdx.x], 1 + kTeams + number_,
                         1 + kTeams + (number_ + 1) % kTeams};
    pdl_wait();
    if (number_ == 0) consumer.load_state();
#pragma unroll 1
    for (int at = first_, slot = 0;; at += kPeriod, slot = after(slot)) {
      meet();
      if (at >= job_.end) break;
      consumer.scan(stage(slot), at, kRound, baton);
    }
    if (number_ == max(job_.end - job_.begin - 1, 0) / kTurn % kTeams) consumer.store_state();
  }

 private:
  using Memory = TiledMemory<T, Tiling>;
  static constexpr int kTeams = Tiling::kTeams, kStages = Memory::kStages;
  // The positions from one of a team's turns to the next, and from one of its stages to the next.
  static constexpr int kRound = kTurn * kTeams, kPeriod = 2 * kRound;

  static __device__ __forceinline__ Memory& memory() {
    return *reinterpret_cast<Memory*>(shared_memory());
  }
  static __device__ __forceinline__ int after(int slot) {
    return slot + 1 < kStages ? slot + 1 : 0;
  }
  __device__ __forceinline__ auto& stage(int slot) const { return memory().stages[number_][slot]; }
  __device__ __forceinline__ void meet() const {
    named_barrier_sync(1 + number_, 32 * (Tiling::kWarps + 1));
  }

  const DirectionalScan& op_;
  const Job& job_;
  const int number_, first_;
};

template <class T, class Tiling, bool kOutputs>
__global__ void __launch_bounds__(32 * Tiling::kAllWarps, Tiling::kBlocksOnSm)
    tiled_scan(const __grid_constant__ DirectionalScan op, const __grid_constant__ Plan plan,
               const __grid_constant__ Projections projections) {
  constexpr int kConsumers = Tiling::kTeams * Tiling::kWarps;
  const int warp = __shfl_sync(kFullMask, threadIdx.y, 0);  // proves that the lanes agree
  const int team = !Tiling::kRelay     ? 0
                   : warp < kConsumers ? warp / Tiling::kWarps
                                       : warp - kConsumers;
  each_job(op, plan, kOutputs, [&](const Job& job) {
    const Team<T, Tiling, kOutputs> own(op, job, team);
    warp < kConsumers ? own.consume(warp % Tiling::kWarps) : own.produce(projections);
    __syncthreads();  // the next direction reads what this one wrote
  });
}

template <class T, class Tiling>
void launch_tiled(const DirectionalScan& op, int64_t splits, const Context& context) {
  const Projections projections = aligned_projections<T>(op, context);
  const auto launch_pass = [&](const Plan& plan, dim3 grid, bool has_outputs) {
    auto kernel = tiled_scan<T, Tiling, true>;
    if constexpr (!Tiling::kRelay) {
      if (!has_outputs) kernel = tiled_scan<T, Tiling, false>;
    }
    launch_scan(kernel, grid, dim3(32, Tiling::kAllWarps), sizeof(TiledMemory<T, Tiling>), context,
                op, plan, projections);
  };
  for_each_pass(op, kTile * Tiling::kWarps, kStageTokens, splits, context, launch_pass);
}

}  // namespace ssmrt::cuda::selective
