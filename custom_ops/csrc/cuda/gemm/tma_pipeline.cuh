// A ring of stages at the start of shared memory, which one thread fills with boxes and others
// empty.
#pragma once

#include <algorithm>

#include "core/arguments.h"
#include "cuda/arch/mbarrier.cuh"

namespace ssmrt::cuda {

struct Ring {
  static constexpr int kMostStages = 8, kBarrierBytes = 2 * kMostStages * sizeof(uint64_t);

  int stages, stage_bytes;

  static Ring within(int bytes, int stage_bytes) {
    return {std::min(int{kMostStages}, (bytes - kBarrierBytes) / stage_bytes), stage_bytes};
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
      mbarrier_init(stage.filled(), 1);
      mbarrier_init(stage.emptied(), arrivals);
    }
    fence_mbarrier_init();
  }

  __device__ __forceinline__ char* data() const {
    return shared_memory() + slot_ * ring_.stage_bytes;
  }
  __device__ __forceinline__ uint32_t filled() const {
    return shared_address(shared_memory()) + ring_.stages * ring_.stage_bytes + 16 * slot_;
  }
  __device__ __forceinline__ uint32_t emptied() const { return filled() + 8; }

  __device__ __forceinline__ void wait_until_filled() const { mbarrier_wait(filled(), phase_); }
  __device__ __forceinline__ void wait_until_emptied() const {
    mbarrier_wait(emptied(), phase_ ^ 1);
  }
  __device__ __forceinline__ void advance() {
    if (++slot_ == ring_.stages) slot_ = 0, phase_ ^= 1;
  }

 private:
  const Ring& ring_;
  int slot_ = 0, phase_ = 0;
};

}  // namespace ssmrt::cuda
