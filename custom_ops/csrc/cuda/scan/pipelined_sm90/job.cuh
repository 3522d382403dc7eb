// What the warpgroups of the pipelined scan share: the block's job, and its shared memory.
#pragma once

#include "cuda/arch/fast_divmod.cuh"
#include "cuda/arch/tma.cuh"
#include "cuda/scan/chunked_sm80/epilogue.cuh"
#include "cuda/scan/chunked_sm80/state.cuh"

namespace ssmrt::cuda::pipelined {

inline constexpr int kSlabs = 2;      // tiles across d_state
inline constexpr int kStages = 4;     // each has its own producer warp
inline constexpr int kConsumers = 2;  // output consumers
inline constexpr int kWarpRows = 16;
inline constexpr int kMostPairs = 32;
inline constexpr int kSurplus = 5;  // chunks; see locate(). 4 and 6 were 2% slower on 32 chunks

// The named barriers.
enum : int { kProducerBarrier = 1, kConsumerBarrier, kPartialBarrier };
inline constexpr int kPartialThreads = kChunkThreads + 32;  // the state consumer and one warp

// A token has 2^kRankShift rows.
template <class OpType, class Element, int kRankShift>
struct Variant {
  using Op = OpType;
  using R = Recurrence<Op>;
  using T = Element;
  using Mma = TileMma<T, kCompilingForSm90>;
  static constexpr int kShift = kRankShift;
  static constexpr int kTokens = kChunkRows >> kShift;  // in a chunk
  static constexpr bool kRotary = R::kRotary, kMimo = kShift > 0;
  static constexpr bool kSplits = !kRotary;  // a split would need the angles before it
  static constexpr bool kHalves = !kRotary;  // of a state beyond kSlabs tiles
};

struct Plan {
  CUtensorMap x, B;  // boxes of a chunk
  CUtensorMap C, y;  // boxes of a warp's rows
  Segmentation sequences;
  // blockIdx.x counts (sequence, head, slice of 64 channels, half of the state, split). The last
  // two form a cluster.
  FastDivmod splits, halves, slices, heads, heads_per_group;
  int sequences_in_grid;
  PartialState<kSlabs>* partials;  // in a cluster, one for each block
};

// Two fp32 weights for a packed pair. For bf16, each is encoded as the sum of two bf16 parts, which
// take two instructions to apply instead of five. fp16 lacks the range for that.
template <class T>
struct PairWeights {
  static __device__ __forceinline__ uint2 encode(float2 by) {
    if constexpr (kIsHalf<T>) return {__float_as_uint(by.x), __float_as_uint(by.y)};
    const uint32_t high = pack<T>(by.x, by.y);
    return {high, pack<T>(by.x - unpack<T>(high).x, by.y - unpack<T>(high).y)};
  }

  static __device__ __forceinline__ uint32_t apply(uint2 by, uint32_t pair) {
    if constexpr (kIsHalf<T>) {
      const float2 wide = unpack<T>(pair);
      return pack<T>(wide.x * __uint_as_float(by.x), wide.y * __uint_as_float(by.y));
    } else {
      const auto of = [](uint32_t bits) { return reinterpret_cast<const __nv_bfloat162&>(bits); };
      const __nv_bfloat162 result = __hfma2(of(pair), of(by.x), __hmul2_rn(of(pair), of(by.y)));
      return reinterpret_cast<const uint32_t&>(result);
    }
  }
};

// Here `leaving` is encoded as PairWeights.
struct StageWeights : ChunkWeights {
  float passing[kChunkRows];  // `later`, decayed to the end of its run of 16 rows
};

template <class V>
struct Memory {
  struct Stage {
    char x[kTileBytes], B[kSlabs][kTileBytes];
  } stages[kStages];
  struct Consumer {
    char C[kSlabs][kTileBytes], state[kSlabs][kTileBytes], y[kTileBytes];
  } consumers[kConsumers];
  // kRotary: each token's fp16 cosine and sine of each pair. In MIMO, x is loaded after them.
  char cos_sin[kStages][V::kRotary ? kTileBytes : 16];
  StageWeights weights[kStages];
  OutputFactors factors;
  // kRotary: these two are in the order of a thread's registers, by its rank and lane % 4.
  uint4 biases[2][4][kMostChunkedRanks * 4];
  float4 mimo_x[4][kMostChunkedRanks * 4];
  float angle_sums[2][4][kMostPairs];  // what each producer warp's tokens add to the angles
  // kHalves: the other half's share of the outputs of two warps, and each warp's mbarrier for that.
  float4 shares[kConsumers][2][V::kHalves ? 8 : 1][32];
  uint64_t exchanges[kConsumers][4];
  uint64_t barriers[3 * kStages + 6 * kConsumers + 1];

  static __device__ __forceinline__ Memory& shared() {
    return *reinterpret_cast<Memory*>(shared_memory());
  }

  __device__ __forceinline__ char* loaded_x(int stage) {
    return V::kMimo ? cos_sin[stage] + V::kTokens * 128 : stages[stage].x;
  }

  // The mbarriers. A stage becomes full, then rotated if kRotary, and then empty once the state
  // consumer and one output consumer are done with it.
  __device__ __forceinline__ uint32_t full(int stage) { return barrier(stage); }
  __device__ __forceinline__ uint32_t rotated(int stage) { return barrier(kStages + stage); }
  __device__ __forceinline__ uint32_t empty(int stage) { return barrier(2 * kStages + stage); }
  __device__ __forceinline__ uint32_t state_full(int consumer) { return barrier(kOwn + consumer); }
  __device__ __forceinline__ uint32_t state_empty(int consumer) {
    return barrier(kOwn + kConsumers + consumer);
  }
  __device__ __forceinline__ uint32_t C_full(int consumer, int warp) {
    return barrier(kOwn + 2 * kConsumers + 4 * consumer + warp);
  }
  // The earlier blocks of the cluster have read the initial state and saved their partial states.
  __device__ __forceinline__ uint32_t partials_ready() { return barrier(2 * kOwn); }

  // Warp w initialises mbarriers w and kOwn + w, and __syncthreads() must follow. Every thread
  // arrives for itself, as racecheck requires, and one more arrival announces the TMA bytes.
  __device__ __forceinline__ void init_barriers(int warp, int earlier_blocks) {
    static_assert(sizeof(barriers) == (2 * kOwn + 1) * sizeof(uint64_t));
    if (warp > kOwn || !elect_one()) return;
    if (warp < 4 * kConsumers) mbarrier_init(shared_address(exchanges) + 8 * warp, 1);
    constexpr int kGroup = kChunkThreads, kProducing = (V::kRotary ? kGroup : 32) + 1;
    const int of_stage = warp < kStages ? kProducing : warp < 2 * kStages ? kGroup : 2 * kGroup;
    if (warp < kOwn) mbarrier_init(barrier(warp), of_stage);
    mbarrier_init(barrier(kOwn + warp), warp < 2 * kConsumers ? kGroup
                                        : warp < kOwn         ? 1
                                                              : max(earlier_blocks, 1));
    fence_mbarrier_init();
  }

 private:
  static constexpr int kOwn = 3 * kStages;  // the output consumers' first mbarrier

  __device__ __forceinline__ uint32_t barrier(int i) { return shared_address(barriers) + 8 * i; }
};

// A block's split of one sequence, whose outputs are chunks 0 to `chunks` - 1.
//
// In a cluster, every block but the first must find the state that enters its split. So it first
// scans its lead, the `lead` chunks before chunk 0, without outputs. The second block starts its
// lead from the initial state, and each later one from zero, `spacing` chunks further on. After
// `spacing` chunks a block saves a partial state, which the later blocks add to theirs.
struct Job {
  ChunkWork work;
  int sequence, split, half;
  int lead, spacing, chunks;
  int number;       // among the sequences that have chunks
  int round;        // among the block's jobs
  unsigned origin;  // the chunks that the block has taken before chunk 0

  __device__ __forceinline__ int stage(int chunk) const { return (origin + chunk) % kStages; }
  __device__ __forceinline__ int phase(int chunk) const { return (origin + chunk) / kStages % 2; }
  __device__ __forceinline__ int consumer(int chunk) const { return (origin + chunk) % kConsumers; }
  __device__ __forceinline__ bool ends_sequence() const {
    return chunks > 0 && work.length == work.rest;
  }

  template <class V>
  __device__ __forceinline__ bool is_full(int chunk) const {
    return (chunk + 1) * V::kTokens <= work.length;
  }

  // The first chunk from `from` on that falls to owner number `own`, when kOwners alternate.
  template <unsigned kOwners>
  __device__ __forceinline__ int first_chunk_of(int from, int own) const {
    return from + (own - origin - from) % kOwners;
  }
};

// Fills in what depends on job.number. The sequence is negative if there is no such job.
template <class V>
__device__ __forceinline__ void locate(const typename V::Op& op, const Plan& plan, Job& job) {
  int length = op.sequences.max_length;
  job.sequence = job.number < op.sequences.count ? job.number : -1;
  job.work.first = int64_t{job.number} * length;
  if (__builtin_expect(op.sequences.offsets != nullptr, 0)) {
    job.sequence = plan.sequences.find(op.sequences, job.number, false).sequence;
    job.work.first = op.sequences.begin(max(job.sequence, 0));
    length = __shfl_sync(kFullMask, int(op.sequences.length(max(job.sequence, 0))), 0);
  }
  // The first block has no lead, so it takes a surplus of chunks. Every lead is then longer than
  // the spacing, which hides the exchange of partial states (about four lead chunks on an H100).
  const int splits = V::kSplits ? plan.splits.value() : 1, chunks = (length - 1u) / V::kTokens + 1;
  const int surplus = min(chunks / 5, kSurplus),
            share = plan.splits.quotient(chunks - surplus - 1) + 1;
  const int before = job.split ? job.split * share + surplus : 0;
  job.work.first += before * V::kTokens;
  job.work.rest = max(length - before * V::kTokens, 0);
  job.work.length = min(job.work.rest, (job.split ? share : share + surplus) * V::kTokens);
  job.chunks = (job.work.length + V::kTokens - 1u) / V::kTokens;
  job.spacing = share + (surplus >= splits - 2);
  job.lead = job.split > 0 && job.chunks > 0 ? before - (job.split - 1) * job.spacing : 0;
  job.origin += job.lead;
}

template <class V>
__device__ __forceinline__ Job first_job(const typename V::Op& op, const Plan& plan) {
  Job job = {};
  job.number = blockIdx.x;
  if constexpr (V::kSplits) job.split = plan.splits.divmod(job.number);
  if constexpr (V::kHalves) job.half = plan.halves.divmod(job.number);
  job.work.first_state = job.half * kSlabs * kTileSide;
  job.work.channel = plan.slices.divmod(job.number) * kTileSide;
  job.work.head = plan.heads.divmod(job.number);
  job.work.group = plan.heads_per_group.quotient(job.work.head);
  locate<V>(op, plan, job);
  return job;
}

// Calls visit(job) for each job of this block. There is only one, unless empty sequences made the
// host choose too small a grid. All the block's warps must call this.
template <class V, class Visit>
__device__ __forceinline__ void each_job(const typename V::Op& op, const Plan& plan, Job job,
                                         Visit visit) {
  while (job.sequence >= 0) {
    visit(job);
    job.number += plan.sequences_in_grid;
    if (job.number >= op.sequences.count) return;
    job.origin += job.chunks;
    ++job.round;
    locate<V>(op, plan, job);
    // The partial states are about to be overwritten.
    if (V::kSplits && job.sequence >= 0 && plan.splits.value() > 1) cluster_sync<true>();
  }
}

// A 16-bit load into a register of its own. The compiler would pack two values of type T into one
// register, and so wait for their loads long before they are needed.
template <class T>
class LazyLoad {
 public:
  __device__ __forceinline__ void fetch(const T* from, bool exists = true) {
    bits_ = 0;
    if (exists) asm volatile("ld.global.u16 %0, [%1];" : "=r"(bits_) : "l"(from));
  }

  __device__ __forceinline__ float value() const {
    uint32_t bits = bits_;
    asm volatile("" : "+r"(bits));
    return unpack<T>(bits).x;
  }

 private:
  uint32_t bits_;
};

// This warp's number in its warpgroup, in a register that the compiler knows to be uniform.
__device__ __forceinline__ int uniform_warp() {
  return __shfl_sync(kFullMask, chunk_thread() / 32, 0);
}

}  // namespace ssmrt::cuda::pipelined
