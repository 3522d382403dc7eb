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
  static constexpr int kWarps = kRelay ? 2 : 4;
  static constexpr int kChannels = kTile * kWarps, kThreads = 32 * kWarps * kTeams;
};

template <class T, class Tiling, bool kOutputs>
class TiledScan {
 public:
  static constexpr int kTeams = Tiling::kTeams, kRound = kTurn * kTeams;
  using Tokens = Stage<T, Tiling::kWarps>;

  struct Memory {
    Tokens stages[kTeams][2];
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
    const StageCopier<T, Tiling::kWarps, kRound> copier(op_, projections, job_);
    Tokens *stage = memory_.stages[team()], *other = stage + 1;
    const int first = job_.begin + team() * kTurn;
    pdl_wait();
    int token = copier.template fetch<kOutputs>(first, *stage), last_token = -1;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (team() == 0 && has_elements(half)) job_.load_state(element(half), kOutputs, S_[half]);
#pragma unroll
      for (int j = 0; j < 2; ++j) rates_[half][j] *= kLog2E;
    }

#pragma unroll 1
    for (int at = first;; at += 2 * kRound) {
      cp_async_wait();
      named_barrier_sync(team_barrier(), 32 * Tiling::kWarps);
      if (kOutputs) copier.write(last_token, *other);
      if (at >= job_.end) break;
      last_token = token;
      token = copier.template fetch<kOutputs>(at + 2 * kRound, *other);
      discretize(*stage, job_.end - at);
      int turn = 0;
#pragma unroll 1
      do {
        scan_turn(*stage, turn * kTurn, at + turn * kRound);
      } while (++turn < 2 && at + kRound < job_.end);
      Tokens* const done = stage;
      stage = other;
      other = done;
    }
    const int last_turn = max(job_.end - job_.begin - 1, 0) / kTurn;
    if (team() == last_turn % kTeams && own_channel() < op_.width) store_state();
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

  // Of 16 ranks of dt. The operand's last 8 rows repeat the channels, and count for nothing.
  __device__ __forceinline__ void load_weights(int from, Pair (&weights)[4]) const {
    const float* row = op_.dt_weight + channel_ * rank_;
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const int rank = from + i / 2 * kTile + 2 * c();
      weights[i] = weights[i + 1] =
          Pair::downcast({rank < rank_ ? row[rank] : 0, rank + 1 < rank_ ? row[rank + 1] : 0});
    }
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

  static __device__ __forceinline__ float* line(Tokens& stage) {
    return stage.lines[threadIdx.y].of[g()];
  }

  // `rest` positions are left. A time step of zero leaves those past the end without effect.
  __device__ __forceinline__ void discretize(Tokens& stage, int rest) const {
    float dt[2][2][4] = {};
    if (rank_) {
      project(stage, 0, weights_, dt);
#pragma unroll 1
      for (int from = 2 * kTile; from < rank_; from += 2 * kTile) {
        Pair weights[4];
        load_weights(from, weights);
        project(stage, from, weights, dt);
      }
    } else {
#pragma unroll
      for (int turn = 0; turn < 2; ++turn) {
        Pair given[2][2];
        stage.template load<true>(turn * kTurn, {Tokens::kDt + column(), Tokens::kDt + column()}, given);
#pragma unroll
        for (int i = 0; i < 2; ++i) given[0][i].upcast(reinterpret_cast<float(&)[2]>(dt[turn][i]));
      }
    }
    rest -= 2 * c();
#pragma unroll
    for (int tile = 0; tile < 4; ++tile) {
      float delta[2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const float raw = dt[tile / 2][tile % 2][j] + bias_, soft = softplus_for<T>(raw);
        const bool exists = tile / 2 * kRound + tile % 2 * kTile + j < rest;
        delta[j] = !exists ? 0 : op_.dt_softplus ? soft : raw;
      }
      store_floats(line(stage) + kTile * tile + 2 * c(), delta);
    }
    __syncwarp();
  }

  static __device__ __forceinline__ void project(const Tokens& stage, int from,
                                                 const Pair (&weights)[4], float (&dt)[2][2][4]) {
#pragma unroll
    for (int turn = 0; turn < 2; ++turn) {
      Pair ranks[2][2];
      stage.template load<false>(turn * kTurn, {Tokens::kDt + from, Tokens::kDt + from + kTile}, ranks);
#pragma unroll
      for (int i = 0; i < 2; ++i) project_ranks<T>(dt[turn][i], weights, {ranks[0][i], ranks[1][i]});
    }
  }

  // The turn from `row` of the stage, which is at `position` of the walk.
  __device__ __forceinline__ void scan_turn(Tokens& stage, int row, int position) {
    Tile tiles[2];
    Pair x[2][2], B[2][2], C[2][2];
    float y[2][2], *const own = line(stage) + row;
    stage.template load<true>(row, {Tokens::kX + column(), Tokens::kX + column()}, x);
    stage.template load<true>(row, {Tokens::kB, Tokens::kB + kTile}, B);
    if constexpr (Tiling::kRelay) {
#pragma unroll
      for (int i = 0; i < 2; ++i) expand(own + kTile * i, x[0][i], {B[0][i], B[1][i]}, tiles[i]);
      relay(position, tiles);
    }
    if constexpr (kOutputs) stage.template load<false>(row, {Tokens::kC, Tokens::kC + kTile}, C);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if constexpr (!Tiling::kRelay) {
        expand(own + kTile * i, x[0][i], {B[0][i], B[1][i]}, tiles[i]);
        advance(tiles[i]);
      }
      if constexpr (kOutputs) read(tiles[i], {C[0][i], C[1][i]}, y[i]);
    }
    if constexpr (kOutputs) {
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 2; ++i) store_floats(own + kTile * i + 2 * c(), y[i]);
    }
  }

  // An outer product takes one token from each of two lanes of a channel, as rows g and g + 8.
  __device__ __forceinline__ void expand(const float* steps, const Pair& x, const Pair (&B)[2],
                                         Tile& tile) {
    float delta[kTile], own[2];
    load_floats(steps, delta);
    load_floats(steps + 2 * c(), own);
    x.upcast(tile.x);
    tile.elapsed = -0.0f;
#pragma unroll
    for (int t = 0; t < kTile; ++t) {
      tile.elapsed += delta[t];
#pragma unroll
      for (int e = 0; e < 4; ++e) tile.decays[t][e] = approx_exp2(delta[t] * rates_[e / 2][e % 2]);
    }
    elapsed_ += tile.elapsed;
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
  __device__ __forceinline__ void relay(int position, Tile (&tiles)[2]) {
    constexpr int kThreads = 2 * 32 * Tiling::kWarps;
    float4& baton = memory_.batons[threadIdx.y][threadIdx.x];
    // The compilers would compute the operands after the wait. The empty asm stops NVVM. ptxas
    // moves nothing past a loop, and cannot know that this one runs at most once.
#pragma unroll
    for (int i = 0; i < 8 * kTile; ++i) {
      Tile& tile = tiles[i / 32];
      asm volatile("" : "+f"(tile.decays[i / 4 % kTile][i % 4]), "+f"(tile.states[i / 4 % kTile][i % 4]));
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
  Memory& memory_;
  const int rank_, channel_;  // the lane's channel, among those of all groups
  float rates_[2][2] = {}, S_[2][2] = {};  // for each half of the state
  Pair weights_[4];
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
  for_each_pass(op, Tiling::kChannels, kStageTokens, splits, context,
                [&](const Plan& plan, dim3 grid, bool has_outputs) {
                  auto kernel = tiled_scan<T, Tiling, true>;
                  if constexpr (!Tiling::kRelay) {
                    if (!has_outputs) kernel = tiled_scan<T, Tiling, false>;
                  }
                  launch_scan(kernel, grid, dim3(32, Tiling::kWarps, Tiling::kTeams),
                              sizeof(typename TiledScan<T, Tiling, true>::Memory), context, op, plan,
                              projections);
                });
}

}  // namespace ssmrt::cuda::selective
