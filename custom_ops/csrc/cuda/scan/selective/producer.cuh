// The producer warp of the tiled scan does all that is not the recurrence. It copies stages in,
// discretises them, and afterwards finishes their outputs and writes those.
#pragma once

#include "cuda/scan/selective/arithmetic.cuh"
#include "cuda/scan/selective/stage.cuh"

namespace ssmrt::cuda::selective {

// It serves kWarps consumers. The two turns of a stage start kApart positions apart.
template <class T, int kWarps, int kApart, bool kOutputs>
class Producer {
 public:
  using Tokens = Stage<T, kWarps>;

  __device__ __forceinline__ Producer(const DirectionalScan& op, const Projections& projections,
                                      const Job& job)
      : op_(op),
        projections_(projections),
        job_(job),
        rank_(op.dt_rank),
        first_(job.slice * Tokens::kChannels + column()),
        channels_(op.width - first_),
        dts_(rank_ ? projections.dt.size - column() : channels_),
        x_(op.x, op.x_column(job.group) + first_),
        z_(op.z, op.y_column(job.group) + first_),
        y_({op.y, op.y_stride()}, op.y_column(job.group) + first_),
        dt_(projections.dt.rows, job.group * projections.dt.pitch + (rank_ ? column() : first_)),
        B_(projections.B.rows, job.group * projections.B.pitch + column()),
        C_(projections.C.rows, job.group * projections.C.pitch + column()) {
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      biases_[warp] = op.dt_bias ? op.dt_bias[channel(warp)] : 0;
      load_weights(warp, 0, weights_[warp]);
    }
  }

  // Starts the copies of the stage at position `at`. What does not exist becomes zeros.
  __device__ __forceinline__ void fetch(int at, Tokens& stage) const {
    if (at < job_.end) {
      int tokens[kWarps];
#pragma unroll
      for (int i = 0; i < kWarps; ++i) tokens[i] = job_.token(position(at, i));
      const auto copy = [&](int to, const Column<T, true>& from, int count, int offset = 0) {
#pragma unroll
        for (int i = 0; i < kWarps; ++i) {
#pragma unroll
          for (int e = 0; e < kTile; e += Tokens::kVector) {
            cp_async(shared_address(stage.rows[row(i)] + column() + to + e),
                     from[tokens[i]] + offset + e, e < count);
          }
        }
      };
      copy(Tokens::kDt, dt_, dts_);
      copy(Tokens::kX, x_, channels_);
      if (column() < kMostTiledState) {
        copy(Tokens::kB, B_, projections_.B.size - column());
        if (kOutputs) copy(Tokens::kC, C_, projections_.B.size - column());
      }
      if (kOutputs && job_.is_gated()) copy(Tokens::kZ, z_, channels_);
      if (kOutputs && job_.adds_to_y()) copy(Tokens::kEarlier, y_, channels_);
#pragma unroll 1
      for (int from = Tokens::kChannels; from < rank_; from += Tokens::kChannels) {
        copy(Tokens::kDt + from, dt_, dts_ - from, from);
      }
    }
    cp_async_commit();
  }

  // Lane (g, c) takes tokens 2c and 2c + 1 of each tile, for channel g of each consumer. A time
  // step of zero leaves the positions past the end without effect.
  __device__ __forceinline__ void discretize(int at, Tokens& stage) const {
    if (at >= job_.end) return;
    const int rest = job_.end - at - 2 * c();
#pragma unroll
    for (int pair = 0; pair < kWarps; pair += 2) {
      float dt[2][4][2] = {};
      rank_ ? project(stage, pair, dt) : read_dt(stage, pair, dt);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int warp = pair + i / 4, tile = i % 4;
        float delta[2];
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const float raw = dt[i / 4][tile][j] + biases_[warp], soft = softplus_for<T>(raw);
          const bool exists = tile / 2 * kApart + tile % 2 * kTile + j < rest;
          delta[j] = !exists ? 0 : op_.dt_softplus ? soft : raw;
        }
        store_floats(stage.lines[warp].of[g()] + kTile * tile + 2 * c(), delta);
      }
    }
  }

  // Adds the earlier directions to the scan's outputs, gates them and writes them.
  __device__ __forceinline__ void write(int at, const Tokens& stage) const {
    constexpr int kVector = Tokens::kVector, kCount = kWarps * kTile / kVector;
    const auto row_of = [](int i) { return row(i * kVector / kTile); };
    const auto offset_of = [](int i) { return i * kVector % kTile; };
    float y[kCount][kVector];
#pragma unroll
    for (int i = 0; i < kCount * kVector; ++i) {
      const int vector = i / kVector, e = i % kVector;
      y[vector][e] = stage.lines[column() / kTile].of[offset_of(vector) + e][row_of(vector)];
    }
    const auto combine = [&](int from, auto function) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        float other[kVector];
        load_floats(stage.rows[row_of(i)] + from + column() + offset_of(i), other);
#pragma unroll
        for (int e = 0; e < kVector; ++e) y[i][e] = function(y[i][e], other[e]);
      }
    };
    if (job_.adds_to_y()) combine(Tokens::kEarlier, [](float u, float more) { return u + more; });
    if (job_.is_gated()) combine(Tokens::kZ, [](float u, float z) { return u * silu_for<T>(z); });
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int place = position(at, i * kVector / kTile);
      if (place >= job_.end || offset_of(i) >= channels_) continue;
      store_floats(y_[job_.token(place)] + offset_of(i), y[i]);
    }
  }

 private:
  using Pair = Vector<T, 2>;

  static __device__ __forceinline__ int g() { return threadIdx.x / 4; }
  static __device__ __forceinline__ int c() { return threadIdx.x % 4; }

  // A lane copies 8 columns of kWarps rows.
  static __device__ __forceinline__ int column() { return threadIdx.x % kWarps * kTile; }
  static __device__ __forceinline__ int row(int i) {
    return threadIdx.x / kWarps + 32 / kWarps * i;
  }
  static __device__ __forceinline__ int position(int at, int i) {
    return at + row(i) + (32 / kWarps * i < kTurn ? 0 : kApart - kTurn);
  }

  __device__ __forceinline__ int channel(int warp) const {
    return job_.channel(job_.slice * Tokens::kChannels + kTile * warp + g());
  }

  // Of 16 ranks of dt.
  __device__ __forceinline__ void load_weights(int warp, int from, Pair (&weights)[2]) const {
    const float* own = op_.dt_weight + channel(warp) * rank_;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int rank = from + i * kTile + 2 * c();
      weights[i] =
          Pair::downcast({rank < rank_ ? own[rank] : 0, rank + 1 < rank_ ? own[rank + 1] : 0});
    }
  }

  // These two fill dt[i][tile], for consumers `pair` + i.
  __device__ __forceinline__ void project(const Tokens& stage, int pair,
                                          float (&dt)[2][4][2]) const {
    Pair weights[2][2] = {{weights_[pair][0], weights_[pair][1]},
                          {weights_[pair + 1][0], weights_[pair + 1][1]}};
#pragma unroll 1
    for (int from = 0;;) {
#pragma unroll
      for (int turn = 0; turn < 2; ++turn) {
        Pair ranks[2][2];
        stage.template load<false>(turn * kTurn, {Tokens::kDt + from, Tokens::kDt + from + kTile},
                                   ranks);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          // The two consumers' channels are rows g and g + 8.
          float sums[] = {dt[0][2 * turn + i][0], dt[0][2 * turn + i][1], dt[1][2 * turn + i][0],
                          dt[1][2 * turn + i][1]};
          project_ranks<T>(sums, {weights[0][0], weights[1][0], weights[0][1], weights[1][1]},
                           {ranks[0][i], ranks[1][i]});
#pragma unroll
          for (int k = 0; k < 4; ++k) dt[k / 2][2 * turn + i][k % 2] = sums[k];
        }
      }
      if ((from += 2 * kTile) >= rank_) break;
#pragma unroll
      for (int i = 0; i < 2; ++i) load_weights(pair + i, from, weights[i]);
    }
  }

  static __device__ __forceinline__ void read_dt(const Tokens& stage, int pair,
                                                 float (&dt)[2][4][2]) {
    const int first = Tokens::kDt + kTile * pair;
#pragma unroll
    for (int turn = 0; turn < 2; ++turn) {
      Pair given[2][2];
      stage.template load<true>(turn * kTurn, {first, first + kTile}, given);
#pragma unroll
      for (int i = 0; i < 4; ++i) given[i / 2][i % 2].upcast(dt[i / 2][2 * turn + i % 2]);
    }
  }

  const DirectionalScan& op_;
  const Projections& projections_;
  const Job& job_;
  const int rank_;
  // The first channel that the lane copies, and how many channels and elements of dt follow.
  const int first_, channels_, dts_;
  const Column<T, true> x_, z_, y_, dt_, B_, C_;
  float biases_[kWarps];
  Pair weights_[kWarps][2];
};

}  // namespace ssmrt::cuda::selective
