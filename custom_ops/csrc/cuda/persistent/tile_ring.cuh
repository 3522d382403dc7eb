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
struct TileCursor {
  int tile;   // its next one, counted from the current instruction's first
  int place;  // that tile's slot, plus kSlots if the slot's mbarriers are in an odd phase

  // Calls visit() for each of its tiles among the instruction's `count`.
  template <class Visit>
  __device__ __forceinline__ void take(int count, Visit visit) {
#pragma unroll 1
    for (; tile < count; tile += kStride, place = later(kStride)) visit();
    tile -= count;
  }

  __device__ __forceinline__ int later(int tiles) const {
    return place + tiles - (place + tiles >= 2 * kSlots ? 2 * kSlots : 0);
  }
  __device__ __forceinline__ int parity() const { return place >= kSlots; }
  __device__ __forceinline__ int slot() const { return place - kSlots * parity(); }
  __device__ __forceinline__ uint32_t full() const {
    return shared_address(control().full) + 8 * slot();
  }
  __device__ __forceinline__ uint32_t empty() const {
    return shared_address(control().empty) + 8 * slot();
  }
  __device__ __forceinline__ char* data() const {
    return shared_memory() + control().ring_at + slot() * control().slot_bytes;
  }
};

// `count` runs of `bytes` each, which lie end to end in a slot. Lane i has the address of run i.
struct TileCopy {
  const char* from;
  int count, bytes;
};

struct TileProducer : TileCursor<kProducerWarps> {
  // More copies in flight than DRAM needs would only queue, and delay the mailbox's traffic. On an
  // H200, 4 tiles make a large model's step 5 to 15% slower, and 12 up to 5%.
  static constexpr int kInFlight = 8;

  int issued = 0;

  // locate(tile) gives a TileCopy. kReadOnce lets L2 evict the tiles first.
  template <bool kReadOnce, class Locate>
  __device__ __forceinline__ void produce(int count, Locate locate) {
    take(count, [&] {
      const TileCopy copy = locate(tile);
      const int lane = threadIdx.x % 32;
      mbarrier_wait(empty(), parity() ^ 1);
      const TileCursor earlier{0, later(2 * kSlots - kInFlight)};
      if ((issued += kProducerWarps) > kInFlight) mbarrier_wait(earlier.full(), earlier.parity());
      __syncwarp();
      if (lane == 0) mbarrier_arrive_expect_tx(full(), copy.count * copy.bytes);
      __syncwarp();
      if (lane >= copy.count) return;
      const uint32_t to = shared_address(data()) + lane * copy.bytes;
      if constexpr (kReadOnce) {
        asm volatile(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
            " [%0], [%1], %2, [%3], %4;" ::"r"(to),
            "l"(copy.from), "r"(copy.bytes), "r"(full()), "l"(evict_first())
            : "memory");
      } else {
        asm volatile(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, "
            "[%3];" ::"r"(to),
            "l"(copy.from), "r"(copy.bytes), "r"(full())
            : "memory");
      }
    });
  }
};

struct TileConsumer : TileCursor<kConsumerWarps> {
  // Calls use(its data) for each tile, once that has landed.
  template <class Use>
  __device__ __forceinline__ void consume(int count, Use use) {
    take(count, [&] {
      const char* const landed = data();
      mbarrier_wait(full(), parity());
      use(landed);
      __syncwarp();
      if (elect_one()) mbarrier_arrive(empty());
    });
  }
};

}  // namespace ssmrt::cuda::persistent
