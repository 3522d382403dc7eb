// A consumer warp of the tiled scan runs the recurrence for 8 channels.
//
// Lane (g, c) = (lane / 4, lane % 4) holds elements 2c, 2c + 1, 2c + 8 and 2c + 9 of channel g's
// state. Tokens come in tiles of 8, of which the lane has x and y of 2c and 2c + 1. Tensor cores
// form the outer products of x and B, and read the state with C. That leaves a multiplication, an
// exponential and a multiply-add for each element.
#pragma once

#include "cuda/arch/mbarrier.cuh"
#include "cuda/scan/selective/arithmetic.cuh"
#include "cuda/scan/selective/stage.cuh"

namespace ssmrt::cuda::selective {

// Where the consumers of a relay hand the state on.
struct Baton {
  float4* state;
  int own_barrier, next_barrier;
};

template <class T, class Tiling, bool kOutputs>
class Consumer {
 public:
  using Tokens = Stage<T, Tiling::kWarps>;

  __device__ __forceinline__ Consumer(const DirectionalScan& op, const Job& job, int warp)
      : op_(op),
        job_(job),
        warp_(warp),
        within_(job.slice * Tokens::kChannels + kTile * warp + g()),
        skip_(op.D ? op.D[job.channel(within_)] : 0) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (has_elements(half)) load_floats(op.A + element(half), rates_[half]);
#pragma unroll
      for (float& rate : rates_[half]) rate *= kLog2E;
    }
  }

  __device__ __forceinline__ void load_state() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (has_elements(half)) job_.load_state(element(half), kOutputs, S_[half]);
    }
  }

  __device__ __forceinline__ void store_state() const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!has_elements(half) || within_ >= op_.width) continue;
      if constexpr (kOutputs) {
        job_.store_state(element(half), S_[half]);
      } else {
        job_.store_partial(
            element(half), S_[half],
            {approx_exp2(elapsed_ * rates_[half][0]), approx_exp2(elapsed_ * rates_[half][1])});
      }
    }
  }

  // The stage at `position` of the walk. Its second turn starts `apart` positions later.
  __device__ __forceinline__ void scan(Tokens& stage, int position, int apart, const Baton& baton) {
    const bool has_second = position + apart < job_.end;
    Tile first[2], second[2];
    if constexpr (Tiling::kRelay) {
      expand(stage, 0, first);
      relay(position, baton, first);
      if (!has_second) return read(stage, 0, first);
      // In one block of code, the first turn's reading fills the gaps between these exponentials.
      expand(stage, kTurn, second);
      read(stage, 0, first);
      relay(position + apart, baton, second);
      read(stage, kTurn, second);
    } else {
#pragma unroll 1
      for (int row = 0; row <= has_second * kTurn; row += kTurn) {
        expand(stage, row, first);
        advance(first[0]);
        advance(first[1]);
        if (kOutputs) read(stage, row, first);
      }
    }
  }

 private:
  using Pair = Vector<T, 2>;

  struct Tile {
    float x[2];  // of the lane's two tokens
    float decays[kTile][4];
    float states[kTile][4];  // what each token adds, and then the state after it
    float elapsed;
  };

  static __device__ __forceinline__ int g() { return threadIdx.x / 4; }
  static __device__ __forceinline__ int c() { return threadIdx.x % 4; }

  __device__ __forceinline__ bool has_elements(int half) const {
    return kTile * half + 2 * c() < op_.d_state;
  }
  __device__ __forceinline__ int element(int half) const {
    return job_.channel(within_) * op_.d_state + kTile * half + 2 * c();
  }

  __device__ __forceinline__ float* line(Tokens& stage) const { return stage.lines[warp_].of[g()]; }

  // The decays and outer products of the turn from `row` of the stage.
  __device__ __forceinline__ void expand(Tokens& stage, int row, Tile (&tiles)[2]) {
    Pair x[2][2], B[2][2];
    float steps[kTurn];
    load_floats(line(stage) + row, steps);
    stage.template load<true>(row, {Tokens::kX + kTile * warp_, Tokens::kX + kTile * warp_}, x);
    stage.template load<true>(row, {Tokens::kB, Tokens::kB + kTile}, B);
#pragma unroll
    for (int t = 0; t < kTurn; ++t) {
      // ptxas would do every multiplication before the first exponential. Tying some tokens to an
      // earlier one's result spreads them over the gaps between the exponentials.
      constexpr int kBack = Tiling::kRelay && !kIsFp32<T> ? 3 : 0;
      float step = steps[t];
      if (kBack && t >= kBack)
        step = fmaf(0, tiles[(t - kBack) / kTile].decays[(t - kBack) % kTile][0], step);
      Tile& tile = tiles[t / kTile];
      tile.elapsed = t % kTile ? tile.elapsed + steps[t] : steps[t];
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const float log2 = step * rates_[e / 2][e % 2];
        // One in eight goes to the FMA pipe. A relay has too few warps to gain from that.
        const bool is_shared = !kIsFp32<T> && !Tiling::kRelay && e == 3 && t % 4 < 2;
        tile.decays[t % kTile][e] = is_shared ? polynomial_exp2(log2) : approx_exp2(log2);
      }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      elapsed_ += tiles[i].elapsed;
      multiply(line(stage) + row + kTile * i, x[0][i], {B[0][i], B[1][i]}, tiles[i]);
    }
  }

  // An outer product takes one token from each of two lanes of a channel, as rows g and g + 8.
  static __device__ __forceinline__ void multiply(const float* steps, const Pair& x,
                                                  const Pair (&B)[2], Tile& tile) {
    float own[2];
    load_floats(steps + 2 * c(), own);
    x.upcast(tile.x);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int lane = i / 4 * 2, j = i / 2 % 2, half = i % 2;
      const float weighted = own[j] * tile.x[j] * kUncut<T>;
      float added[4] = {}, b[2];
      B[half].upcast(b);
      mma_for<T>(added, {c() == lane ? weighted : 0, c() == lane + 1 ? weighted : 0}, {b[j]});
#pragma unroll
      for (int k = 0; k < 4; ++k) tile.states[2 * (lane + k / 2) + j][2 * half + k % 2] = added[k];
    }
  }

  // In fp32, the decays' rounding must not add up from tile to tile. So the state that leaves a
  // tile is decayed once, by the exact amount, and takes what the tokens add on their own.
  __device__ __forceinline__ void advance(Tile& tile) {
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      float &carried = S_[e / 2][e % 2], state = carried, added = tile.states[0][e];
#pragma unroll
      for (int t = 0; t < kTile; ++t) {
        if (t > 0) added = fmaf(tile.decays[t][e], added, tile.states[t][e]);
        tile.states[t][e] = state = fmaf(tile.decays[t][e], state, tile.states[t][e]);
      }
      carried = kIsFp32<T> ? Decay<T>::of(tile.elapsed * rates_[e / 2][e % 2]).step(carried, added)
                           : state;
    }
  }

  // Takes the state from the team before, advances it and hands it on.
  __device__ __forceinline__ void relay(int position, const Baton& baton, Tile (&tiles)[2]) {
    constexpr int kThreads = 2 * 32 * Tiling::kWarps;
    // The compilers would compute the operands after the wait. The empty asm stops NVVM. ptxas
    // moves nothing past a loop, and cannot know that this one runs at most once.
#pragma unroll
    for (int i = 0; i < 8 * kTile; ++i) {
      Tile& tile = tiles[i / 32];
      asm volatile(""
                   : "+f"(tile.decays[i / 4 % kTile][i % 4]),
                     "+f"(tile.states[i / 4 % kTile][i % 4]));
    }
#pragma unroll 1
    for (int left = position > job_.begin ? blockDim.y : 0; left > 0; left -= Tiling::kAllWarps) {
      named_barrier_sync(baton.own_barrier, kThreads);
      const float4 S = *baton.state;
      S_[0][0] = S.x, S_[0][1] = S.y, S_[1][0] = S.z, S_[1][1] = S.w;
    }
    advance(tiles[0]);
    advance(tiles[1]);
    if (position + kTurn < job_.end) {
      *baton.state = {S_[0][0], S_[0][1], S_[1][0], S_[1][1]};
      named_barrier_arrive(baton.next_barrier, kThreads);
    }
  }

  // Replaces the time steps of the turn from `row` by its outputs.
  __device__ __forceinline__ void read(Tokens& stage, int row, const Tile (&tiles)[2]) const {
    Pair C[2][2];
    float y[2][2];
    stage.template load<false>(row, {Tokens::kC, Tokens::kC + kTile}, C);
#pragma unroll
    for (int i = 0; i < 2; ++i) read(tiles[i], {C[0][i], C[1][i]}, y[i]);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2; ++i) store_floats(line(stage) + row + kTile * i + 2 * c(), y[i]);
  }

  // A product reads two tokens' states with every token's C. Lane c keeps the two that match.
  __device__ __forceinline__ void read(const Tile& tile, const Pair (&C)[2], float (&y)[2]) const {
    float low[2], high[2];
    C[0].upcast(low);
    C[1].upcast(high);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const auto &even = tile.states[2 * j], &odd = tile.states[2 * j + 1];
      float sums[4] = {};
      mma_for<T>(sums, {even[0], odd[0], even[1], odd[1]}, low);
      mma_for<T>(sums, {even[2], odd[2], even[3], odd[3]}, high);
      if (j == 0 || c() == j) y[0] = sums[0], y[1] = sums[3];
    }
#pragma unroll
    for (int j = 0; j < 2; ++j) y[j] = fmaf(y[j], kUncut<T>, skip_ * tile.x[j]);
  }

  const DirectionalScan& op_;
  const Job& job_;
  const int warp_, within_;  // the consumer in its team, and the lane's channel in its group
  const float skip_;
  float rates_[2][2] = {}, S_[2][2] = {};  // for each half of the state
  float elapsed_ = 0;
};

}  // namespace ssmrt::cuda::selective
