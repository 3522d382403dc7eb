// A ring of stages at the start of shared memory. One producer thread fills them by TMA, and
// consumer warpgroups empty them. Each stage has a `full` and an `empty` mbarrier.
#pragma once

#include <algorithm>

#include "cuda/arch/mbarrier.cuh"
#include "cuda/arch/mma_tile.cuh"
#include "cuda/gemm/epilogue.cuh"
#include "ops/gemm.h"

namespace ssmrt::cuda {

// Why TMA could not load a problem's x and weights for wgmma.
inline std::optional<Declined> tma_declines(const Gemm& gemm, const Device& device) {
  if (gemm.x.type == DType::kFloat32) return Declined::kType;
  if (!device.hopper) return Declined::kArchitecture;
  if (gemm.k == 0 || gemm.k % 8 || gemm.x.stride == 0) return Declined::kShape;
  if (std::max({gemm.m, gemm.n, gemm.k}) > 1 << 24) return Declined::kTooLarge;
  if (!rows_start_at(8, gemm.x) || !aligned(16, gemm.projection.weight, gemm.quantized.data)) {
    return Declined::kAlignment;
  }
  return std::nullopt;
}

struct Ring {
  static constexpr int kMaxStages = 8, kBarrierBytes = 2 * kMaxStages * sizeof(uint64_t);

  int stages, stage_bytes;

  static Ring within(int bytes, int stage_bytes) {
    return {std::min(int{kMaxStages}, (bytes - kBarrierBytes) / stage_bytes), stage_bytes};
  }

  // Its barriers follow the stages.
  SSMRT_INLINE int bytes() const { return stages * stage_bytes + kBarrierBytes; }
};

class Stage {
 public:
  __device__ __forceinline__ explicit Stage(const Ring& ring) : ring_(ring) {}

  // By one thread. A stage is empty again after that many arrivals.
  static __device__ __forceinline__ void init_barriers(const Ring& ring, int arrivals) {
    Stage stage(ring);
    for (int i = 0; i < ring.stages; ++i, stage.advance()) {
      mbarrier_init(stage.full(), 1);
      mbarrier_init(stage.empty(), arrivals);
    }
    fence_mbarrier_init();
  }

  __device__ __forceinline__ char* data() const {
    return shared_memory() + slot_ * ring_.stage_bytes;
  }
  __device__ __forceinline__ uint32_t full() const {
    return shared_address(shared_memory()) + ring_.stages * ring_.stage_bytes + 16 * slot_;
  }
  __device__ __forceinline__ uint32_t empty() const { return full() + 8; }

  __device__ __forceinline__ void wait_full() const { mbarrier_wait(full(), phase_); }
  __device__ __forceinline__ void wait_empty() const { mbarrier_wait(empty(), phase_ ^ 1); }
  __device__ __forceinline__ void advance() {
    if (++slot_ == ring_.stages) slot_ = 0, phase_ ^= 1;
  }

 private:
  const Ring& ring_;
  int slot_ = 0, phase_ = 0;
};

// Adds up `steps` stages for consumer 0 or 1. A stage has a tile of weights for each consumer, and
// then the tokens, which a cluster of two blocks shares. So a stage is released to both blocks.
template <class T, int kBlocks>
__device__ __forceinline__ void multicast_mainloop(float (&sums)[kBlocks][4], Stage& stage,
                                                   int consumer, int steps) {
  uint32_t last_stage = 0;
  const auto release = [&] {
    if (threadIdx.x % 32 < 2) mbarrier_arrive_remote_relaxed(threadIdx.x % 32, last_stage);
  };
  fence_registers(sums);
#pragma unroll 1
  for (int step = 0; step < steps; ++step, stage.advance()) {
    stage.wait_full();
    wgmma_tile<T>(sums, stage.data() + consumer * kTileBytes, stage.data() + 2 * kTileBytes);
    wgmma_wait<1>();
    if (step > 0) release();
    last_stage = stage.empty();
  }
  wgmma_wait<0>();
  fence_registers(sums);
  release();
}

}  // namespace ssmrt::cuda
