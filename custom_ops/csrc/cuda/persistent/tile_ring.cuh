// The ring through which weights and the KV cache reach shared memory.
//
// A block numbers its tiles through the whole step. Tile t passes through slot t % 24, from
// producer warp t % 4 to consumer warp t % 12. The producers run ahead of the consumers, also into
// later instructions, so DRAM stays busy while a consumer waits for its input.
#pragma once

#include "cuda/arch/tma.cuh"
#include "cuda/persistent/mailbox.cuh"

namespace ssmrt::cuda::persistent {

// One warp's place among the tiles, of which it takes every kStride-th.
template <int kStride>
class TileCursor {
 public:
  __device__ __forceinline__ TileCursor(const Params& params, int warp)
      : params_(params), next_(warp) {}

 protected:
  // Calls visit(its number in the instruction) for this warp's share of the next `count` tiles.
  template <class Visit>
  __device__ __forceinline__ void take(int count, Visit visit) {
#pragma unroll 1
    for (; next_ < passed_ + count; next_ += kStride) visit(next_ - passed_);
    passed_ += count;
  }

  static __device__ __forceinline__ uint32_t full(unsigned tile) {
    return shared_address(control().full + tile % kSlots);
  }
  static __device__ __forceinline__ uint32_t empty(unsigned tile) {
    return shared_address(control().empty + tile % kSlots);
  }
  static __device__ __forceinline__ int parity(unsigned tile) { return tile / kSlots % 2; }
  __device__ __forceinline__ char* slot() const {
    return shared_memory() + params_.ring_at + next_ % kSlots * params_.slot_bytes;
  }

  const Params& params_;
  unsigned next_, passed_ = 0;
};

// `count` runs of `bytes` each, which lie end to end in a slot. Lane i has the address of run i.
struct TileCopy {
  const char* from;
  int count, bytes;
};

class TileProducer : public TileCursor<kProducerWarps> {
 public:
  using TileCursor::TileCursor;

  // locate(tile) gives a TileCopy. kReadOnce lets L2 evict the tiles first.
  template <bool kReadOnce, class Locate>
  __device__ __forceinline__ void produce(int count, Locate locate) {
    take(count, [&](int tile) {
      const TileCopy copy = locate(tile);
      const int lane = threadIdx.x % 32;
      mbarrier_wait(empty(next_), parity(next_) ^ 1);
      // More copies in flight than DRAM needs would only queue, and delay the mailbox's traffic.
      const unsigned in_flight = params_.in_flight;
      if (next_ >= in_flight) mbarrier_wait(full(next_ - in_flight), parity(next_ - in_flight));
      __syncwarp();
      if (lane == 0) mbarrier_arrive_expect_tx(full(next_), copy.count * copy.bytes);
      __syncwarp();
      if (lane >= copy.count) return;
      const uint32_t to = shared_address(slot()) + lane * copy.bytes;
      if constexpr (kReadOnce) {
        asm volatile(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
            " [%0], [%1], %2, [%3], %4;" ::"r"(to),
            "l"(copy.from), "r"(copy.bytes), "r"(full(next_)), "l"(evict_first())
            : "memory");
      } else {
        asm volatile(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
            ::"r"(to), "l"(copy.from), "r"(copy.bytes), "r"(full(next_))
            : "memory");
      }
    });
  }
};

class TileConsumer : public TileCursor<kConsumerWarps> {
 public:
  using TileCursor::TileCursor;

  // Calls use(tile, its slot) once the tile has landed.
  template <class Use>
  __device__ __forceinline__ void consume(int count, Use use) {
    take(count, [&](int tile) {
      mbarrier_wait(full(next_), parity(next_));
      use(tile, slot());
      __syncwarp();
      if (threadIdx.x % 32 == 0) mbarrier_arrive(empty(next_));
    });
  }
};

}  // namespace ssmrt::cuda::persistent
