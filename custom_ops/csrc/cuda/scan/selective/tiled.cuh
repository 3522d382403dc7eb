// The selective scan for a state of up to 16.
//
// A warp owns 8 channels, and lane (g, c) = (lane / 4, lane % 4) holds elements 2c, 2c + 1, 2c + 8
// and 2c + 9 of channel g's state. Tokens come in tiles of 8, of which the lane discretises 2c and
// 2c + 1. Tensor cores project dt, form the outer products of x and B, and read the state with C.
// That leaves a multiplication, an exponential and a multiply-add for each element, and the
// exponentials bound the kernel.
//
// With too few channels to fill the GPU, several teams of warps split the time as a relay. Each
// takes every nth turn of tokens, and computes its decays and outer products on its own. Only the
// multiply-adds wait for the state from the turn before, so no work is done twice.
#pragma once

#include "cuda/arch/mbarrier.cuh"
#include "cuda/scan/selective/arithmetic.cuh"
#include "cuda/scan/selective/stage.cuh"

namespace ssmrt::cuda::selective {

// A block is (lanes, the warps of a team, teams).
template <int kTeamCount, int kBlockCount>
struct Tiling {
  static constexpr int kTeams = kTeamCount, kBlocksOnSm = kBlockCount;
  static constexpr bool kRelay = kTeams > 1;
  static constexpr int kWarps = kRelay ? 2 : 4, kTurn = kRelay ? 2 * kTile : 4 * kTile;
  static constexpr int kChannels = kTile * kWarps, kThreads = 32 * kWarps * kTeams;
};

template <class T, class Tiling, bool kOutputs>
class TiledScan {
 public:
  static constexpr int kTurn = Tiling::kTurn, kTeams = Tiling::kTeams;
  using Turn = Stage<T, Tiling::kWarps, kTurn>;

  struct Memory {
    Turn stages[kTeams][2];
    float4 batons[Tiling::kWarps][32];
  };

  __device__ __forceinline__ TiledScan(const DirectionalScan& op, const Job& job, Memory& memory)
      : op_(op),
        job_(job),
        memory_(memory),
        rank_(op.dt_rank),
        // Lanes past the last channel repeat its weights, and store nothing.
        channel_(job.group * op.width + min(own_channel(), static_cast<int>(op.width) - 1)) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (has_elements(half)) load_floats(op.A + element(half), rates_[half]);
    }
    bias_ = op.dt_bias ? op.dt_bias[channel_] : 0;
    skip_ = op.D ? op.D[channel_] : 0;
    load_weights(0, weights_);
  }

  __device__ __forceinline__ void run(const Projections& projections) {
    constexpr int kRound = kTurn * kTeams;
    const StageCopier<T, Tiling::kWarps, kTurn> copier(op_, projections, job_);
    Turn *stage = memory_.stages[team()], *other = stage + 1;
    const int first = job_.begin + team() * kTurn;
    pdl_wait();
    copier.template fetch<kOutputs>(first, *stage);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (team() == 0 && has_elements(half)) job_.load_state(element(half), kOutputs, S_[half]);
#pragma unroll
      for (int j = 0; j < 2; ++j) rates_[half][j] *= kLog2E;
    }
    round_weights(weights_);

#pragma unroll 1
    for (int at = first;; at += kRound) {
      cp_async_wait();
      named_barrier_sync(team_barrier(), 32 * Tiling::kWarps);
      if (kOutputs && at > first) copier.write(at - kRound, *other);
      if (at >= job_.end) break;
      copier.template fetch<kOutputs>(at + kRound, *other);
#pragma unroll 1
      for (int token = 0; token < kTurn && at + token < job_.end; token += 2 * kTile) {
        scan_tiles(*stage, token, at + token);
      }
      Turn* const done = stage;
      stage = other;
      other = done;
    }
    const int last_turn = max(job_.end - job_.begin - 1, 0) / kTurn;
    if (team() == last_turn % kTeams && own_channel() < op_.width) store_state();
  }

 private:
  // Values for two tiles are [tile][which of the lane's two].
  using Pairs = float[2][2];

  struct Tile {
    Decay<T> decays[kTile][4];
    float states[kTile][4];  // what each token adds, and then the state after it
  };

  static __device__ __forceinline__ int g() { return threadIdx.x / 4; }
  static __device__ __forceinline__ int c() { return threadIdx.x % 4; }
  static __device__ __forceinline__ int column() { return kTile * threadIdx.y; }
  static __device__ __forceinline__ int team() { return Tiling::kRelay ? threadIdx.z : 0; }
  static __device__ __forceinline__ int team_barrier() { return 1 + team(); }
  static __device__ __forceinline__ int baton_barrier(int team) { return 1 + kTeams + team; }

  __device__ __forceinline__ int own_channel() const {
    return job_.slice * Tiling::kChannels + column() + g();
  }
  __device__ __forceinline__ bool has_elements(int half) const {
    return kTile * half + 2 * c() < op_.d_state;
  }
  __device__ __forceinline__ int element(int half) const {
    return channel_ * op_.d_state + kTile * half + 2 * c();
  }

  // Of 16 ranks of dt.
  __device__ __forceinline__ void load_weights(int from, Pairs& weights) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int rank = from + i / 2 * kTile + 2 * c() + i % 2;
      weights[i / 2][i % 2] = rank < rank_ ? op_.dt_weight[channel_ * rank_ + rank] : 0;
    }
  }
  static __device__ __forceinline__ void round_weights(Pairs& weights) {
#pragma unroll
    for (int i = 0; i < 4; ++i) weights[i / 2][i % 2] = before_mma<T>(weights[i / 2][i % 2]);
  }

  __device__ __forceinline__ void store_state() const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!has_elements(half)) continue;
      if constexpr (kOutputs) {
        job_.store_state(element(half), S_[half]);
      } else {
        job_.store_partial(element(half), S_[half],
                           {approx_exp2(elapsed_ * rates_[half][0]),
                            approx_exp2(elapsed_ * rates_[half][1])});
      }
    }
  }

  // Two tiles, from `token` of the stage, which is at `position` of the walk.
  __device__ __forceinline__ void scan_tiles(Turn& stage, int token, int position) {
    Pairs inputs[2], delta, B[2];
    stage.template load<true>(token, {Turn::kX + column(), Turn::kDt + column()}, inputs);
    stage.template load<true>(token, {Turn::kB, Turn::kB + kTile}, B);
    const Pairs& x = inputs[0];
    if (rank_) project(stage, token, inputs[1]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // A time step of zero leaves the tokens past the end without effect.
      const float dt = inputs[1][i / 2][i % 2] + bias_, soft = softplus_for<T>(dt);
      const bool exists = position + i / 2 * kTile + 2 * c() + i % 2 < job_.end;
      delta[i / 2][i % 2] = !exists ? 0 : op_.dt_softplus ? soft : dt;
    }

    Tile tiles[2];
    Pairs y, C[2];
    if constexpr (Tiling::kRelay) {
#pragma unroll
      for (int i = 0; i < 2; ++i) expand(delta[i], x[i], B[0][i], B[1][i], tiles[i]);
      relay(position, tiles);
    }
    if constexpr (kOutputs) stage.template load<false>(token, {Turn::kC, Turn::kC + kTile}, C);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if constexpr (!Tiling::kRelay) {
        expand(delta[i], x[i], B[0][i], B[1][i], tiles[i]);
        advance(tiles[i]);
      }
      if constexpr (kOutputs) read(tiles[i], C[0][i], C[1][i], y[i]);
    }
    if constexpr (kOutputs) finish(stage, token, x, y);
  }

  __device__ __forceinline__ void project(const Turn& stage, int token, Pairs& dt) const {
    float sums[2][4] = {};
    const auto add = [&](int from, const Pairs& weights) {
      Pairs low_rank[2];
      stage.template load<false>(token, {Turn::kDt + from, Turn::kDt + from + kTile}, low_rank);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        mma_for<T>(sums[i % 2], {weights[i / 2][0], 0, weights[i / 2][1], 0}, low_rank[i / 2][i % 2]);
      }
    };
    add(0, weights_);
#pragma unroll 1
    for (int from = 2 * kTile; from < rank_; from += 2 * kTile) {
      Pairs weights;
      load_weights(from, weights);
      round_weights(weights);
      add(from, weights);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) dt[i / 2][i % 2] = sums[i / 2][i % 2];
  }

  // In the product for tokens 2j and 2j + 1, their channels are rows g and g + 8.
  __device__ __forceinline__ void expand(const float (&delta)[2], const float (&x)[2],
                                         const float (&B_low)[2], const float (&B_high)[2],
                                         Tile& tile) {
    const float even = before_mma<T>(delta[0] * x[0]), odd = before_mma<T>(delta[1] * x[1]);
#pragma unroll
    for (int t = 0; t < kTile; ++t) {
      const float step = __shfl_sync(kFullMask, delta[t % 2], t / 2, 4);
      elapsed_ += step;
#pragma unroll
      for (int e = 0; e < 4; ++e) tile.decays[t][e] = Decay<T>::of(step * rates_[e / 2][e % 2]);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int j = i / 2, half = i % 2;
      float added[4];
      product_for<T>(added, {c() == j ? even : 0, 0, 0, c() == j ? odd : 0}, half ? B_high : B_low);
#pragma unroll
      for (int k = 0; k < 4; ++k) tile.states[2 * j + k / 2][2 * half + k % 2] = added[k];
    }
  }

  __device__ __forceinline__ void advance(Tile& tile) {
#pragma unroll
    for (int i = 0; i < 4 * kTile; ++i) {
      float &S = S_[i / 2 % 2][i % 2], &state = tile.states[i / 4][i % 4];
      state = S = tile.decays[i / 4][i % 4].step(S, state);
    }
  }

  // Takes the state from the team before, advances it and hands it on.
  __device__ __forceinline__ void relay(int position, Tile (&tiles)[2]) {
    constexpr int kThreads = 2 * 32 * Tiling::kWarps;
    float4& baton = memory_.batons[threadIdx.y][threadIdx.x];
    // The compilers would compute the operands after the wait. The empty asm stops NVVM. ptxas
    // moves nothing past a loop, and cannot know that this one runs at most once.
#pragma unroll
    for (int i = 0; i < 8 * kTile; ++i) {
      Tile& tile = tiles[i / 32];
      asm volatile("" : "+f"(tile.decays[i / 4 % kTile][i % 4].value),
                   "+f"(tile.states[i / 4 % kTile][i % 4]));
    }
#pragma unroll 1
    for (int teams = position > job_.begin ? blockDim.z : 0; teams > 0; teams -= kTeams) {
      named_barrier_sync(baton_barrier(team()), kThreads);
      const float4 S = baton;
      S_[0][0] = S.x, S_[0][1] = S.y, S_[1][0] = S.z, S_[1][1] = S.w;
    }
    advance(tiles[0]);
    advance(tiles[1]);
    if (position + kTurn < job_.end) {
      baton = {S_[0][0], S_[0][1], S_[1][0], S_[1][1]};
      named_barrier_arrive(baton_barrier((team() + 1) % kTeams), kThreads);
    }
  }

  // A product reads two tokens' states with every token's C. Lane c keeps the two that match.
  static __device__ __forceinline__ void read(const Tile& tile, const float (&C_low)[2],
                                              const float (&C_high)[2], float (&y)[2]) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const auto &even = tile.states[2 * j], &odd = tile.states[2 * j + 1];
      float sums[4];
      product_for<T>(sums, {even[0], odd[0], even[1], odd[1]}, C_low);
      mma_for<T>(sums, {even[2], odd[2], even[3], odd[3]}, C_high);
      if (j == 0 || c() == j) y[0] = sums[0], y[1] = sums[3];
    }
  }

  __device__ __forceinline__ void finish(Turn& stage, int token, const Pairs& x, Pairs& y) const {
    // The tensor cores cut the state's bits off, which on average takes this much from it.
    constexpr float kUncut = kIsFp32<T> ? 1 : 1 + 0x1p-11f / (2 * kLn2);
    Pairs others[2];
    stage.template load<true>(token, {Turn::kZ + column(), Turn::kEarlier + column()}, others);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int tile = i / 2, j = i % 2;
      float value = fmaf(y[tile][j], kUncut, skip_ * x[tile][j]);
      if (op_.z.data) value *= silu_for<T>(others[0][tile][j]);
      if (job_.adds_to_y()) value += others[1][tile][j];
      stage.rows[token + kTile * tile + 2 * c() + j][Turn::kX + column() + g()] = from_float<T>(value);
    }
  }

  const DirectionalScan& op_;
  const Job& job_;
  Memory& memory_;
  const int rank_, channel_;  // the lane's channel, among those of all groups
  Pairs rates_ = {}, S_ = {};  // for each half of the state
  Pairs weights_;
  float bias_, skip_, elapsed_ = 0;
};

template <class T, class Tiling, bool kOutputs>
__global__ void __launch_bounds__(Tiling::kThreads, Tiling::kBlocksOnSm)
    tiled_scan(const __grid_constant__ DirectionalScan op, const __grid_constant__ Plan plan,
               const __grid_constant__ Projections projections) {
  using Scan = TiledScan<T, Tiling, kOutputs>;
  each_job(op, plan, kOutputs, [&](const Job& job) {
    Scan(op, job, *reinterpret_cast<typename Scan::Memory*>(shared_memory())).run(projections);
    __syncthreads();  // the next direction reads what this one wrote
  });
}

template <class T, class Tiling>
void launch_tiled(const DirectionalScan& op, int64_t splits, const Context& context) {
  const Projections projections = aligned_projections<T>(op, context);
  for_each_pass(op, Tiling::kChannels, Tiling::kTurn, splits, context,
                [&](const Plan& plan, dim3 grid, bool has_outputs) {
                  auto kernel = tiled_scan<T, Tiling, true>;
                  if constexpr (!Tiling::kRelay) {
                    if (!has_outputs) kernel = tiled_scan<T, Tiling, false>;
                  }
                  launch_pdl(kernel, grid, dim3(32, Tiling::kWarps, Tiling::kTeams),
                             sizeof(typename TiledScan<T, Tiling, true>::Memory), context, op, plan,
                             projections);
                });
}

}  // namespace ssmrt::cuda::selective
