// One of the two warpgroups that make the outputs, each of every other chunk:
//
//   M = (C B^T) . (the decay and weight between two rows)       lower triangular
//   Y = diag(entering) C S^T + D X + M X
//
// A warp owns 16 rows. It fetches those of C itself, and C and M never leave its registers.
#pragma once

#include "cuda/pipeline/rotator.cuh"

namespace ssmrt::cuda::pipeline {

template <class V>
class Writer {
 public:
  using Op = typename V::Op;

  __device__ __forceinline__ Writer(const Op& op, const Plan& plan, int number)
      : op_(op), plan_(plan), memory_(Memory<V>::shared()), number_(number), warp_(uniform_warp()) {
    int sequence;
    const ChunkWork column = column_of_block(plan, sequence);
    skip_ = skip_of(op, column.head, 0);
    if constexpr (V::kRotates) {
      Rotator<V>::load_constants(op, column.head);
      if (number == 0) Mover(op, column).load_factors(memory_.factors);
      synchronize(2, kWriters * kChunkThreads);
    }
  }

  __device__ __forceinline__ void run(const Job& job) {
    fetch_C(job, job.first_turn<kWriters>(0, number_));
    int chunk = job.first_turn<kWriters>(-job.lead, number_);
    for (; chunk < 0; chunk += kWriters) {
      wait_phase(memory_.fed(job.stage(chunk)), job.phase(chunk));
      arrive_as_warp(memory_.used(job.stage(chunk)));
    }
    Mover mover(op_, job.work);
#pragma unroll 1
    for (; chunk < job.chunks; chunk += kWriters, phase_ ^= 1) write(job, chunk, mover);
  }

 private:
  using T = typename V::T;
  using Products = typename V::Products;
  using Mover = ChunkMover<Op, T, kSlabs>;

  __device__ __forceinline__ void write(const Job& job, int chunk, Mover& mover) {
    const int stage = job.stage(chunk);
    auto& own = memory_.writers[number_];
    const auto& tiles = memory_.stages[stage];
    const Weights& weights = memory_.weights[stage];

    TRACE(chunk, 0) // EXP
    wait_phase(memory_.C_landed(number_, warp_), phase_);
    TileOperand C[kSlabs] = {load_rows(own.C[0], warp_), load_rows(own.C[1], warp_)};
    wait_phase(memory_.fed(stage), job.phase(chunk));
    TRACE(chunk, 1) // EXP
    if constexpr (V::kRotates) {
      Rotator<V>::rotate(stage, warp_, C);
      wait_phase(memory_.rotated(stage), job.phase(chunk));
    }
    TRACE(chunk, 2) // EXP
    TileSums scores, y;
    start_product(scores, C, tiles.B);
    __syncwarp();
    fetch_C(job, chunk + kWriters);
    TRACE(chunk, 3) // EXP
    wait_phase(memory_.state_given(number_), phase_);
    TRACE(chunk, 4) // EXP
    start_product(y, C, own.state);
    Products::template wait<1>(scores);
    TRACE(chunk, 5) // EXP
    const TileOperand mix = mix_of(scores, weights);
    mover.fetch_gate(chunk * V::kTokens);
    TRACE(chunk, 6) // EXP
    Products::template wait<0>(y);
    arrive_as_warp(memory_.state_used(number_));

    TRACE(chunk, 7) // EXP
    decay_and_skip(job.work, y, weights, load_rows(tiles.x, warp_));
    Products::template wait<0>(y);
    TRACE(chunk, 8) // EXP
    Products::begin();
    Products::template multiply<Right::kPlain>(y, mix, tiles.x, true);
    Products::commit();
    Products::template wait<0>(y);
    if constexpr (V::kRotates) {
      if (chunk + 1 == job.chunks) Rotator<V>::leave(op_, job, stage);
    }
    TRACE(chunk, 9) // EXP
    arrive_as_warp(memory_.used(stage));

    store_rows<V>(own.y, warp_, to_operand<T>(y));
    __syncwarp();
    mover.write(chunk * V::kTokens, own.y, memory_.factors);
    TRACE(chunk, 10) // EXP
  }

  // Rows beyond the sequence may hold anything: they reach only outputs that are not written.
  __device__ __forceinline__ void fetch_C(const Job& job, int chunk) const {
    if (chunk >= job.chunks || !is_elected()) return;
    const uint32_t landed = memory_.C_landed(number_, warp_);
    const int token = job.work.first + chunk * V::kTokens + (kWarpRows * warp_ >> V::kShift);
    arrive_expecting(landed, kSlabs * kTileBytes / 4);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      copy_box(memory_.writers[number_].C[slab] + warp_ * (kTileBytes / 4), plan_.C,
               {token, job.work.group, slab * kTileSide}, landed);
    }
  }

  // sums = C right^T
  static __device__ __forceinline__ void start_product(TileSums& sums,
                                                       const TileOperand (&C)[kSlabs],
                                                       const char (&right)[kSlabs][kTileBytes]) {
    Products::begin();
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      Products::template multiply<Right::kTransposed>(sums, C[slab], right[slab], slab > 0);
    }
    Products::commit();
  }

  __device__ __forceinline__ int row(int half) const {
    return kWarpRows * warp_ + threadIdx.x % 32 / 4 + 8 * half;
  }

  // Left of the diagonal's 16 x 16 block, a decay is one factor for the row and one for the column.
  // They meet at the end of the column's block, so neither exceeds 1.
  __device__ __forceinline__ TileOperand mix_of(const TileSums& scores,
                                                const Weights& weights) const {
    const float position[2] = {weights.position[row(0)], weights.position[row(1)]};
    float2 diagonal[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      diagonal[i] = diagonal_weights<Op>(weights, V::kShift, position[i % 2], warp_, i);
    }
    TileOperand mix;
#pragma unroll
    for (int across = 0; across < 4; ++across) {
      const auto fill = [&](auto by) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float* pair = &scores.at[2 * across + i / 2][2 * (i % 2)];
          mix.at[across][i] = pack<T>(pair[0] * by(i).x, pair[1] * by(i).y);
        }
      };
      if (across < 3 && across < warp_) {
        const float end = weights.position[kWarpRows * across + kWarpRows - 1];
        const float rows[2] = {approx_exp2(position[0] - end), approx_exp2(position[1] - end)};
        fill([&](int i) {
          const float2 columns = column_weights(weights.passing, 2 * across + i / 2);
          return make_float2(rows[i % 2] * columns.x, rows[i % 2] * columns.y);
        });
      } else if (across == warp_) {
        fill([&](int i) { return diagonal[i]; });
      } else {
#pragma unroll
        for (uint32_t& pair : mix.at[across]) pair = 0;
      }
    }
    return mix;
  }

  __device__ __forceinline__ void decay_and_skip(const ChunkWork& work, TileSums& y,
                                                 const Weights& weights,
                                                 const TileOperand& x) const {
    const float entering[2] = {weights.entering[row(0)], weights.entering[row(1)]};
    const auto apply = [&](auto skip) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const float2 pair = unpack<T>(x.at[i / 4][i % 4]);
        const int channel = i / 2 * 8 + 2 * (threadIdx.x % 4);
        float* sums = &y.at[i / 2][2 * (i % 2)];
        sums[0] = fmaf(sums[0], entering[i % 2], skip(channel) * pair.x);
        sums[1] = fmaf(sums[1], entering[i % 2], skip(channel + 1) * pair.y);
      }
    };
    if constexpr (!V::kRotates) {
      if (op_.D_per_channel && op_.D) {
        const float* D = op_.D + work.head * op_.head_dim + work.channel;
        const int channels = op_.head_dim - work.channel;
        return apply([&](int channel) { return channel < channels ? D[channel] : 0.0f; });
      }
    }
    apply([&](int) { return skip_; });
  }

  const Op& op_;
  const Plan& plan_;
  Memory<V>& memory_;
  int number_, warp_;
  int phase_ = 0;  // the parity of the chunks that it has written
  float skip_;
};

}  // namespace ssmrt::cuda::pipeline
