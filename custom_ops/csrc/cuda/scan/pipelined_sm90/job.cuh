// What the warpgroups of the pipelined scan share: the block's job, and its shared memory.
#pragma once

#include "cuda/arch/fast_divmod.cuh"
#include "cuda/arch/tma.cuh"
#include "cuda/scan/chunked_sm80/epilogue.cuh"
#include "cuda/scan/chunked_sm80/state.cuh"

namespace ssmrt::cuda::pipeline {

inline constexpr int kSlabs = 2;   // tiles across the state
inline constexpr int kStages = 4;  // each is fed by its own warp
inline constexpr int kWriters = 2;
inline constexpr int kWarpRows = 16;
inline constexpr int kMostPairs = 32;
inline constexpr int kSurplus = 5;  // chunks; see locate(). 4 and 6 were 2% slower on 32 chunks

// The numbered barriers.
enum : int { kAmongFeeders = 1, kAmongWriters, kRecordLeft };
inline constexpr int kRecordThreads = kChunkThreads + 32;  // the carrier, and a warp of a writer

// A token has 2^kRankShift rows.
template <class OpType, class Element, int kRankShift>
struct Variant {
  using Op = OpType;
  using T = Element;
  using Mma = TileMma<T, kCompilingForSm90>;
  static constexpr int kShift = kRankShift;
  static constexpr int kTokens = kChunkRows >> kShift;  // in a chunk
  static constexpr bool kRotates = kIsMamba3<Op>, kMimo = kShift > 0;
};

struct Plan {
  CUtensorMap x, B;  // boxes of a chunk
  CUtensorMap C, y;  // boxes of a warp's rows
  Segmentation sequences;
  // The blocks count (sequence, head, slice of 64 channels, piece). The pieces make a cluster.
  FastDivmod pieces, slices, heads, heads_per_group;
  int sequences_in_grid;
  DType stored;                  // of Mamba-2's pool: fp32, or bf16 in the provider
  StateRecord<kSlabs>* records;  // in a cluster, one for each block
};

// Two fp32 weights for a pair of elements. For bf16 each is the sum of two parts, which takes two
// instructions to apply instead of five. fp16 has not the range for that.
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
struct Weights : ChunkWeights {
  float passing[kChunkRows];  // `later`, decayed to the end of its run of 16 rows
};

template <class V>
struct Memory {
  struct Stage {
    char x[kTileBytes], B[kSlabs][kTileBytes];
  } stages[kStages];
  struct Writer {
    char C[kSlabs][kTileBytes], state[kSlabs][kTileBytes], y[kTileBytes];
  } writers[kWriters];
  // Mamba-3: for each token, the fp16 cosine and sine of each pair. In MIMO x lands after them.
  char turns[kStages][V::kRotates ? kTileBytes : 16];
  Weights weights[kStages];
  OutputFactors factors;
  // Mamba-3: these two in the order of a thread's registers, by its rank and lane % 4.
  uint4 biases[2][4][kMostChunkedRanks * 4];
  float4 mimo_x[4][kMostChunkedRanks * 4];
  float turned[2][4][kMostPairs];  // what each feeding warp's tokens add to the angles
  uint64_t barriers[3 * kStages + 6 * kWriters + 1];

  static __device__ __forceinline__ Memory& shared() {
    return *reinterpret_cast<Memory*>(shared_memory());
  }

  __device__ __forceinline__ char* landed_x(int stage) {
    return V::kMimo ? turns[stage] + V::kTokens * 128 : stages[stage].x;
  }

  // A stage is fed, then in Mamba-3 rotated, then used by the carrier and a writer.
  __device__ __forceinline__ uint32_t fed(int stage) { return barrier(stage); }
  __device__ __forceinline__ uint32_t rotated(int stage) { return barrier(kStages + stage); }
  __device__ __forceinline__ uint32_t used(int stage) { return barrier(2 * kStages + stage); }
  __device__ __forceinline__ uint32_t state_given(int writer) { return barrier(kOwn + writer); }
  __device__ __forceinline__ uint32_t state_used(int writer) {
    return barrier(kOwn + kWriters + writer);
  }
  __device__ __forceinline__ uint32_t C_landed(int writer, int warp) {
    return barrier(kOwn + 2 * kWriters + 4 * writer + warp);
  }
  // The earlier blocks of the cluster have read the initial state and left their records.
  __device__ __forceinline__ uint32_t recorded() { return barrier(2 * kOwn); }

  // Every thread arrives for itself, as racecheck needs, and one more arrival announces the copies.
  // Warp w sets up barriers w and kOwn + w. A barrier of the block must follow.
  __device__ __forceinline__ void init_barriers(int warp, int earlier_blocks) {
    static_assert(sizeof(barriers) == (2 * kOwn + 1) * sizeof(uint64_t));
    if (warp > kOwn || !elect_one()) return;
    constexpr int kGroup = kChunkThreads, kFeeding = (V::kRotates ? kGroup : 32) + 1;
    const int of_stage = warp < kStages ? kFeeding : warp < 2 * kStages ? kGroup : 2 * kGroup;
    if (warp < kOwn) mbarrier_init(barrier(warp), of_stage);
    mbarrier_init(barrier(kOwn + warp), warp < 2 * kWriters ? kGroup
                                        : warp < kOwn       ? 1
                                                            : max(earlier_blocks, 1));
    fence_mbarrier_init();
  }

 private:
  static constexpr int kOwn = 3 * kStages;  // the first barrier of the writers

  __device__ __forceinline__ uint32_t barrier(int i) { return shared_address(barriers) + 8 * i; }
};

// A block's piece of one sequence. It has chunks 0 to `chunks` - 1.
//
// In a cluster, every block but the first must find the state that enters its piece. It scans
// chunks
// -`lead` to -1 for their state alone. The second block starts that from the initial state, and
// each later one from zero, `spacing` chunks further on. After that many chunks a block leaves its
// state as a record, which the later blocks add to theirs.
struct Job {
  ChunkWork work;
  int sequence, piece;
  int lead, spacing, chunks;
  int number;       // among the sequences that have chunks
  int round;        // among the block's jobs
  unsigned origin;  // the chunks that the block has taken before chunk 0

  __device__ __forceinline__ int stage(int chunk) const { return (origin + chunk) % kStages; }
  __device__ __forceinline__ int phase(int chunk) const { return (origin + chunk) / kStages % 2; }
  __device__ __forceinline__ int writer(int chunk) const { return (origin + chunk) % kWriters; }
  __device__ __forceinline__ bool ends_sequence() const {
    return chunks > 0 && work.length == work.rest;
  }

  template <class V>
  __device__ __forceinline__ bool is_whole(int chunk) const {
    return (chunk + 1) * V::kTokens <= work.length;
  }

  // The first chunk from `from` on that falls to number `own` of kTakers, who take turns.
  template <unsigned kTakers>
  __device__ __forceinline__ int first_turn(int from, int own) const {
    return from + (own - origin - from) % kTakers;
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
  // The first block has no lead, so it takes a surplus. That makes every lead longer than the
  // spacing, and the records travel meanwhile, which takes about four chunks of a lead on an H100.
  const int pieces = V::kRotates ? 1 : plan.pieces.value(), chunks = (length - 1u) / V::kTokens + 1;
  const int surplus = min(chunks / 5, kSurplus),
            share = plan.pieces.quotient(chunks - surplus - 1) + 1;
  const int before = job.piece ? job.piece * share + surplus : 0;
  job.work.first += before * V::kTokens;
  job.work.rest = max(length - before * V::kTokens, 0);
  job.work.length = min(job.work.rest, (job.piece ? share : share + surplus) * V::kTokens);
  job.chunks = (job.work.length + V::kTokens - 1u) / V::kTokens;
  job.spacing = share + (surplus >= pieces - 2);
  job.lead = job.piece > 0 && job.chunks > 0 ? before - (job.piece - 1) * job.spacing : 0;
  job.origin += job.lead;
}

template <class V>
__device__ __forceinline__ Job first_job(const typename V::Op& op, const Plan& plan) {
  Job job = {};
  job.number = blockIdx.x;
  if constexpr (!V::kRotates) job.piece = plan.pieces.divmod(job.number);
  job.work.channel = plan.slices.divmod(job.number) * kTileSide;
  job.work.head = plan.heads.divmod(job.number);
  job.work.group = plan.heads_per_group.quotient(job.work.head);
  locate<V>(op, plan, job);
  return job;
}

// Calls visit(job) for each job of this block: one, unless empty sequences misled the host. All its
// warps call this.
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
    // The records are about to be used again.
    if (!V::kRotates && job.sequence >= 0 && plan.pieces.value() > 1) cluster_sync<true>();
  }
}

// A 16-bit element in a register of its own. Two of type T would be packed into one, which would
// wait for their loads long before they are needed.
template <class T>
class Fetched {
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

}  // namespace ssmrt::cuda::pipeline
