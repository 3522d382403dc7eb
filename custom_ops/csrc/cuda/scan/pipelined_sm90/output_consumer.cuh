// One of the two warpgroups that compute the outputs, each for every other chunk. L is the causal
// mask of the decays and weights between two rows:
//
//   M = (C B^T) . L + D
//   Y = diag(entering) C S^T + M X
//
// A warp owns 16 rows. It loads those of C itself, and C and M never leave its registers.
#pragma once

#include "cuda/scan/pipelined_sm90/rotary.cuh"

namespace ssmrt::cuda::pipelined {

template <class V>
class OutputConsumer {
 public:
  using Op = typename V::Op;

  // M is triangular, so the two order their rows oppositely, which balances the warp schedulers.
  __device__ __forceinline__ OutputConsumer(const Op& op, const Plan& plan, const Job& first,
                                            int number)
      : op_(op),
        plan_(plan),
        memory_(Memory<V>::shared()),
        number_(number),
        down_(uniform_warp() ^ 3 * number),
        skip_(skips_by_channel() || first.half ? 0 : V::R::skip(op, first.work.head, 0)) {
    if constexpr (V::kRotary) {
      Rotary<V>::load_constants(op, first.work.head);
      if (number == 0) memory_.factors.load(op, first.work.head);
      named_barrier_sync(kConsumerBarrier, kConsumers * kChunkThreads);
    }
  }

  __device__ __forceinline__ void run(const Job& job) {
    int chunk = job.first_chunk_of<kConsumers>(0, number_);
    fetch_C(job, chunk);
    if constexpr (V::kSplits) {
      if (plan_.splits.value() > 1 && number_ == 0 && down_ == 0) release_later_blocks(job);
      // Until the lead is over, the parity of a stage's barrier does not tell which chunk it holds.
      if (job.lead > 0 && chunk < job.chunks) mbarrier_wait(memory_.state_full(number_), phase_);
    }
    Output output(op_, job.work, V::kShift, down_);
#pragma unroll 1
    for (; chunk < job.chunks; chunk += kConsumers, phase_ ^= 1) write(job, chunk, output);
    tma_store_wait();
    // The other half must have made its last arrival before this block ends.
    if (has_halves() && !stores_rows(job)) mbarrier_wait(exchange(), phase_ ^ 1);
  }

 private:
  using T = typename V::T;
  using Mma = typename V::Mma;
  using Output = ChunkEpilogue<Op, T>;

  // Tells the later blocks that the state consumer has saved its partial state and read the initial
  // one, which the last block will overwrite. The fence takes as long as two lead chunks, so the
  // state consumer does not do this itself.
  __device__ __forceinline__ void release_later_blocks(const Job& job) const {
    named_barrier_sync(kPartialBarrier, kPartialThreads);
    const int block = job.split + 1 + threadIdx.x % 32;
    const int splits = plan_.splits.value();
    if (block < splits) mbarrier_arrive_remote(job.half * splits + block, memory_.partials_ready());
    __syncwarp();
  }

  __device__ __forceinline__ void write(const Job& job, int chunk, Output& output) {
    const int stage = job.stage(chunk);
    auto& own = memory_.consumers[number_];
    const auto& tiles = memory_.stages[stage];
    const StageWeights& weights = memory_.weights[stage];

    mbarrier_wait(memory_.C_full(number_, down_), phase_);
    FragmentA C[kSlabs] = {load_rows(own.C[0], down_), load_rows(own.C[1], down_)};
    mbarrier_wait(memory_.full(stage), job.phase(chunk));
    if constexpr (V::kRotary) {
      Rotary<V>::rotate(stage, down_, C);
      mbarrier_wait(memory_.rotated(stage), job.phase(chunk));
    }
    Accumulator scores, y;
    start_gemm(scores, C, tiles.B);
    __syncwarp();
    fetch_C(job, chunk + kConsumers);
    mbarrier_wait(memory_.state_full(number_), phase_);
    start_gemm(y, C, own.state);
    Mma::template wait<0>(scores);
    Mma::template wait<0>(y);
    mbarrier_arrive(memory_.state_empty(number_));

    const FragmentA mix = mix_of(scores, weights);
    output.fetch_gate(chunk * V::kTokens);
    decay(y, weights);
    if (__builtin_expect(skips_by_channel() && !job.half, 0))
      add_skip(job.work, y, load_rows(tiles.x, down_));
    fence_registers(y.at);
    Mma::fence();
    Mma::template gemm<OperandB::kPlain>(y, mix, tiles.x, true);
    Mma::commit();
    Mma::template wait<0>(y);
    if constexpr (V::kRotary) {
      if (chunk + 1 == job.chunks) Rotary<V>::store_small_states(op_, job, stage);
    }
    mbarrier_arrive(memory_.empty(stage));

    if (has_halves()) {
      if (!stores_rows(job)) return send_share(job, y);
      add_share(job, y);
    }
    store(job.work, chunk * V::kTokens, to_fragment<T>(y), output);
  }

  // Each half of the state gives a share of y. The two blocks take alternate warps' rows, and get
  // the other's share of those through distributed shared memory. A warp's mbarrier tells the
  // receiver that the share has come, and the sender that it has been read.
  __device__ __forceinline__ bool has_halves() const {
    return V::kHalves && plan_.halves.value() > 1;
  }
  __device__ __forceinline__ bool stores_rows(const Job& job) const {
    return down_ % 2 == job.half;
  }
  __device__ __forceinline__ uint32_t exchange() const {
    return shared_address(&memory_.exchanges[number_][down_]);
  }
  __device__ __forceinline__ int other_half(const Job& job) const {
    return (job.half ^ 1) * plan_.splits.value() + job.split;
  }
  __device__ __forceinline__ const float4* share(int j) const {
    return &memory_.shares[number_][down_ / 2][j][threadIdx.x % 32];
  }

  __device__ __forceinline__ void send_share(const Job& job, const Accumulator& y) const {
    mbarrier_wait(exchange(), phase_ ^ 1);
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      store_async(address_in(other_half(job), shared_address(share(j))), y.at[j],
                  address_in(other_half(job), exchange()));
    }
  }

  __device__ __forceinline__ void add_share(const Job& job, Accumulator& y) const {
    if (elect_one()) mbarrier_arrive_expect_tx(exchange(), 32 * sizeof(y));
    mbarrier_wait(exchange(), phase_);
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const float4 other = *share(j);
      y.at[j][0] += other.x, y.at[j][1] += other.y, y.at[j][2] += other.z, y.at[j][3] += other.w;
    }
    fence_registers(y.at);
    __syncwarp();
    if (elect_one()) mbarrier_arrive_remote_relaxed(other_half(job), exchange());
  }

  // Sixteen whole rows that need no epilogue are stored by TMA.
  __device__ __forceinline__ void store(const ChunkWork& work, int at, const FragmentA& y,
                                        const Output& output) const {
    char* tile = memory_.consumers[number_].y;
    const int token = at + kWarpRows * down_;
    if constexpr (!V::kRotary) tma_store_wait();
    __syncwarp();
    store_fragment<Mma>(tile, down_, y);
    if (!V::kRotary && !op_.z.data && token + kWarpRows <= work.length) {
      Mma::fence_shared();
      __syncwarp();
      if (!elect_one()) return;
      return tma_store(tile + down_ * (kTileBytes / 4), plan_.y,
                       {static_cast<int>(work.first) + token, work.head, work.channel});
    }
    __syncwarp();
    output.write(at, tile, memory_.factors);
  }

  // Rows beyond the sequence may hold anything: they reach only outputs that are not written.
  __device__ __forceinline__ void fetch_C(const Job& job, int chunk) const {
    if (chunk >= job.chunks || !elect_one()) return;
    const uint32_t full = memory_.C_full(number_, down_);
    const int token = job.work.first + chunk * V::kTokens + (kWarpRows * down_ >> V::kShift);
    mbarrier_arrive_expect_tx(full, kSlabs * kTileBytes / 4);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      tma_load(memory_.consumers[number_].C[slab] + down_ * (kTileBytes / 4), plan_.C,
               {token, job.work.group, job.work.first_state + slab * kTileSide}, full);
    }
  }

  // sums = C right^T
  static __device__ __forceinline__ void start_gemm(Accumulator& sums, const FragmentA (&C)[kSlabs],
                                                    const char (&right)[kSlabs][kTileBytes]) {
    Mma::fence();
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      Mma::template gemm<OperandB::kTransposed>(sums, C[slab], right[slab], slab > 0);
    }
    Mma::commit();
  }

  __device__ __forceinline__ int row(int half) const {
    return kWarpRows * down_ + threadIdx.x % 32 / 4 + 8 * half;
  }

  // This warp's rows of M. Each warp's share of the triangle has its own straight-line code.
  __device__ __forceinline__ FragmentA mix_of(const Accumulator& scores,
                                              const StageWeights& weights) const {
    if (down_ < 2) return down_ == 0 ? mix_of<0>(scores, weights) : mix_of<1>(scores, weights);
    return down_ == 2 ? mix_of<2>(scores, weights) : mix_of<3>(scores, weights);
  }

  // Left of the diagonal's 16 x 16 block, a decay is the product of a row's factor and a column's.
  // Both are relative to the end of the column's block, so neither exceeds 1.
  template <int kDown>
  __device__ __forceinline__ FragmentA mix_of(const Accumulator& scores,
                                              const StageWeights& weights) const {
    const float position[2] = {weights.position[row(0)], weights.position[row(1)]};
    const int beyond = threadIdx.x % 32 / 4 - 2 * (threadIdx.x % 4);  // row - column
    const float2 skip = make_float2(beyond == 0 ? skip_ : 0, beyond == 1 ? skip_ : 0);
    FragmentA mix = {};
#pragma unroll
    for (int n = 0; n < 4 * (kDown + 1); ++n) {
      const int across = n / 4, i = n % 4;
      const float* pair = &scores.at[n / 2][2 * (i % 2)];
      if (across < kDown) {
        const float end = weights.position[kWarpRows * (across + 1) - 1];
        const float rows = approx_exp2(position[i % 2] - end);
        const float2 columns = column_weights(weights.passing, n / 2);
        mix.at[across][i] = pack<T>(pair[0] * columns.x * rows, pair[1] * columns.y * rows);
      } else if (i != 2) {
        const float2 by = diagonal_weights<Op>(weights, V::kShift, position[i % 2], kDown, i);
        const float2 added = i == 1 ? make_float2(0, 0) : skip;
        mix.at[across][i] = pack<T>(fmaf(pair[0], by.x, added.x), fmaf(pair[1], by.y, added.y));
      }
    }
    return mix;
  }

  __device__ __forceinline__ void decay(Accumulator& y, const StageWeights& weights) const {
    const float entering[2] = {weights.entering[row(0)], weights.entering[row(1)]};
#pragma unroll
    for (int i = 0; i < 32; ++i) y.at[i / 4][i % 4] *= entering[i % 4 / 2];
  }

  // A D for each channel cannot be added to M's diagonal.
  __device__ __forceinline__ bool skips_by_channel() const { return V::R::skips_by_channel(op_); }

  __device__ __forceinline__ void add_skip(const ChunkWork& work, Accumulator& y,
                                           const FragmentA& x) const {
    const float* D = op_.D + work.head * op_.head_dim + work.channel + 2 * (threadIdx.x % 4);
    const int channels = op_.head_dim - work.channel;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float2 pair = unpack<T>(x.at[i / 4][i % 4]);
      const int channel = i / 2 * 8;
      float* sums = &y.at[i / 2][2 * (i % 2)];
      sums[0] = fmaf(channel < channels ? D[channel] : 0.0f, pair.x, sums[0]);
      sums[1] = fmaf(channel < channels ? D[channel + 1] : 0.0f, pair.y, sums[1]);
    }
  }

  const Op& op_;
  const Plan& plan_;
  Memory<V>& memory_;
  int number_, down_;  // which output consumer, and which 16 rows
  int phase_ = 0;      // the parity of the chunks that it has written
  float skip_;
};

}  // namespace ssmrt::cuda::pipelined
