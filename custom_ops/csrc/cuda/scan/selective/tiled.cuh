// The selective scan for a state of up to 16, with everything in registers.
//
// A warp owns 8 channels, and lane (g, c) = (lane / 4, lane % 4) holds elements 4c to 4c + 3 of
// channel g's state. Tokens come in tiles of 8. A lane loads and stores two channels of token g,
// and after a transposition discretises tokens 2c and 2c + 1 of channel g. Tensor cores project dt,
// form the outer products of x and B, and read the state with C. That leaves a multiplication, an
// exponential and a multiply-add for each element, and the exponentials bound the kernel.
//
// With too few channels to fill the GPU, several warps split the time as a relay. Each takes every
// nth turn of tokens and computes its decays and outer products on its own. Only the multiply-adds
// wait for the state from the turn before, so no work is done twice.
#pragma once

#include "cuda/arch/mbarrier.cuh"
#include "cuda/scan/selective/arithmetic.cuh"
#include "cuda/scan/selective/job.cuh"

namespace ssmrt::cuda::selective {

inline constexpr int kTile = 8;  // channels, tokens, and ranks of dt in one product
inline constexpr int kMostTiledState = 16;

// A block is (lanes, the warps of a relay, tiles of channels). A turn is kTiles tiles of tokens.
template <class T, int kTiles, bool kRelay, bool kOutputs>
class TiledScan {
 public:
  __device__ __forceinline__ TiledScan(const DirectionalScan& op, const Job& job)
      : op_(op),
        job_(job),
        width_(op.width),
        rank_(op.dt_rank),
        first_((job.slice * blockDim.z + threadIdx.z) * kTile),
        // Lanes past the last channel repeat it, and store nothing.
        pair_(min(first_ + 2 * c(), width_ - 2)),
        channel_(job.group * width_ + min(first_ + g(), width_ - 1)),
        has_state_(4 * c() < op.d_state),
        x_(op.x, op.x_column(job.group) + pair_),
        dt_(op.dt, rank_ ? job.group * rank_ + 2 * c() : job.group * width_ + pair_),
        B_(op.B, job.group * op.d_state + 4 * c()),
        C_(op.C, job.group * op.d_state + 4 * c()),
        z_(op.z, op.y_column(job.group) + pair_),
        y_(op.y, op.y_stride(), op.y_column(job.group) + pair_) {
    if (has_state_) load_floats(op.A + element(), rates_);
    bias_ = op.dt_bias ? op.dt_bias[channel_] : 0;
    skip_ = op.D ? op.D[channel_] : 0;
#pragma unroll
    for (int i = 0; i < kHeldRanks / kTile; ++i) load_weights(kTile * i, weights_[i]);
  }

  // `vectors`: B and C can be loaded four elements at a time.
  __device__ __forceinline__ void run(bool vectors, float4* baton) {
    constexpr int kTurn = kTile * kTiles;
    const int round = kRelay ? kTurn * blockDim.y : kTurn, place = kRelay ? threadIdx.y : 0;
    const int barrier = 1 + threadIdx.z * blockDim.y;
    int at = job_.begin + place * kTurn;
    pdl_wait();
    if (first_ >= width_) return;
    Inputs next[kTiles];
    fetch(at, vectors, next);
    float S[4] = {}, elapsed = 0;
    if (place == 0 && has_state_) job_.load_state(element(), kOutputs, S);
#pragma unroll
    for (float& rate : rates_) rate *= kLog2E;

    for (; at < job_.end; at += round) {
      Inputs inputs[kTiles];
      Tile tiles[kTiles];
#pragma unroll
      for (int i = 0; i < kTiles; ++i) inputs[i] = next[i];
      fetch(at + round, vectors, next);
      discretize(inputs, job_.end - at, tiles);
#pragma unroll
      for (Tile& tile : tiles) expand(tile, elapsed);

      if (kRelay && at > job_.begin) {
        named_barrier_sync(barrier + place, 64);
        load_floats(&baton->x, S);
      }
#pragma unroll
      for (int t = 0; t < kTurn; ++t) {
        Tile& tile = tiles[t / kTile];
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          tile.states[t % kTile][e] = S[e] =
              tile.decays[t % kTile][e].step(S[e], tile.states[t % kTile][e]);
        }
      }
      if (kRelay && at + kTurn < job_.end) {
        store_floats(&baton->x, S);
        named_barrier_arrive(barrier + (place + 1 < blockDim.y ? place + 1 : 0), 64);
      } else if (kRelay && owns_state()) {
        job_.store_state(element(), S);
      }
      if constexpr (kOutputs) write(inputs, tiles, job_.end - at);
    }

    if (kRelay || !owns_state()) return;
    if constexpr (kOutputs) {
      job_.store_state(element(), S);
    } else {
      float decay[4];
#pragma unroll
      for (int e = 0; e < 4; ++e) decay[e] = approx_exp2(elapsed * rates_[e]);
      job_.store_partial(element(), S, decay);
    }
  }

 private:
  static constexpr int kHeldRanks = 16;  // further ranks of dt are loaded when they are needed
  using Pair = Vector<T, 2>;

  // Of token g of a tile.
  struct Inputs {
    int token;
    Pair x, dt[kHeldRanks / kTile], z, earlier;
    Vector<T, 4> B, C;
  };

  struct Tile {
    float x[2], delta[2];  // of tokens 2c and 2c + 1
    float B[2][2];         // for each half of the lanes' elements, as an operand
    Decay<T> decays[kTile][4];
    float states[kTile][4];  // what each token adds, and then the state after it
  };

  static __device__ __forceinline__ int g() { return threadIdx.x / 4; }
  static __device__ __forceinline__ int c() { return threadIdx.x % 4; }
  __device__ __forceinline__ int element() const { return channel_ * op_.d_state + 4 * c(); }
  __device__ __forceinline__ bool owns_state() const { return has_state_ && first_ + g() < width_; }

  static __device__ __forceinline__ Pair half_of(const Vector<T, 4>& four, int half) {
    return reinterpret_cast<const Pair*>(&four)[half];
  }

  static __device__ __forceinline__ Vector<T, 4> load_four(const T* from, bool vector) {
    if (vector) return Vector<T, 4>::load(from);
    float values[4];
#pragma unroll
    for (int e = 0; e < 4; ++e) values[e] = to_float(from[e]);
    return Vector<T, 4>::downcast(values);
  }

  __device__ __forceinline__ void load_weights(int from, float (&weights)[2]) const {
    weights[0] = weights[1] = 0;
    if (from + 2 * c() >= rank_) return;
    load_floats(op_.dt_weight + channel_ * rank_ + from + 2 * c(), weights);
#pragma unroll
    for (float& weight : weights) weight = before_mma<T>(weight);
  }

  __device__ __forceinline__ void fetch(int at, bool vectors, Inputs (&tiles)[kTiles]) const {
    if (at >= job_.end) return;
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      Inputs& in = tiles[i] = {job_.token(at + kTile * i + g())};
      in.x = Pair::load(x_[in.token]);
      if (!rank_ || 2 * c() < rank_) in.dt[0] = Pair::load(dt_[in.token]);
      if (kTile + 2 * c() < rank_) in.dt[1] = Pair::load(dt_[in.token] + kTile);
      if (kOutputs && op_.z.data) in.z = Pair::load(z_[in.token]);
      if (kOutputs && job_.adds_to_y()) in.earlier = Pair::load(y_[in.token]);
    }
    const auto fetch_projections = [&](bool vector) {
#pragma unroll
      for (Inputs& in : tiles) {
        if (has_state_) in.B = load_four(B_[in.token], vector);
        if (kOutputs && has_state_) in.C = load_four(C_[in.token], vector);
      }
    };
    vectors ? fetch_projections(true) : fetch_projections(false);
  }

  static __device__ __forceinline__ void project(const float (&weights)[2], const Pair& low_rank,
                                                 float (&sums)[4]) {
    float values[2];
    low_rank.upcast(values);
    mma_for<T>(sums, {weights[0], 0, weights[1], 0}, values);
  }

  // `rest` tokens are left. A time step of zero leaves the others without effect.
  __device__ __forceinline__ void discretize(const Inputs (&inputs)[kTiles], int rest,
                                             Tile (&tiles)[kTiles]) const {
    float dt[kTiles][4] = {};
    if (rank_) {
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        project(weights_[i / kTiles], inputs[i % kTiles].dt[i / kTiles], dt[i % kTiles]);
      }
#pragma unroll 1
      for (int from = kHeldRanks; from < rank_; from += kTile) {
        float weights[2];
        load_weights(from, weights);
#pragma unroll
        for (int i = 0; i < kTiles; ++i) {
          const bool exists = from + 2 * c() < rank_;
          project(weights, exists ? Pair::load(dt_[inputs[i].token] + from) : Pair{}, dt[i]);
        }
      }
    } else {
#pragma unroll
      for (int i = 0; i < kTiles; ++i) {
        transposed(inputs[i].dt[0]).upcast(reinterpret_cast<float (&)[2]>(dt[i]));
      }
    }
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      transposed(inputs[i].x).upcast(tiles[i].x);
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        transposed(half_of(inputs[i].B, j)).upcast(tiles[i].B[j]);
        const float raw = dt[i][j] + bias_, soft = softplus_for<T>(raw);
        tiles[i].delta[j] = kTile * i + 2 * c() + j >= rest ? 0 : op_.dt_softplus ? soft : raw;
      }
    }
  }

  // In the product for tokens 2j and 2j + 1, their channels are rows g and g + 8.
  __device__ __forceinline__ void expand(Tile& tile, float& elapsed) const {
    const float even = before_mma<T>(tile.delta[0] * tile.x[0]);
    const float odd = before_mma<T>(tile.delta[1] * tile.x[1]);
#pragma unroll
    for (int t = 0; t < kTile; ++t) {
      const float delta = __shfl_sync(kFullMask, tile.delta[t % 2], t / 2, 4);
      elapsed += delta;
#pragma unroll
      for (int e = 0; e < 4; ++e) tile.decays[t][e] = Decay<T>::of(delta * rates_[e]);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int j = i / 2, half = i % 2;
      float added[4] = {-0.0f, -0.0f, -0.0f, -0.0f};
      mma_for<T>(added, {c() == j ? even : 0, 0, 0, c() == j ? odd : 0}, tile.B[half]);
#pragma unroll
      for (int k = 0; k < 4; ++k) tile.states[2 * j + k / 2][2 * half + k % 2] = added[k];
    }
  }

  // A product reads two tokens' states with every token's C. Lane c keeps the two that match.
  __device__ __forceinline__ void write(const Inputs (&inputs)[kTiles], const Tile (&tiles)[kTiles],
                                        int rest) const {
    // The tensor cores cut the state's bits off, which on average takes this much from it.
    constexpr float kUncut = kIsFp32<T> ? 1 : 1 + 0x1p-11f / (2 * kLn2);
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      float C[2][2], y[2] = {}, z[2], earlier[2];
      half_of(inputs[i].C, 0).upcast(C[0]);
      half_of(inputs[i].C, 1).upcast(C[1]);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const auto &even = tiles[i].states[2 * j], &odd = tiles[i].states[2 * j + 1];
        float sums[4] = {-0.0f, -0.0f, -0.0f, -0.0f};
        mma_for<T>(sums, {even[0], odd[0], even[1], odd[1]}, C[0]);
        mma_for<T>(sums, {even[2], odd[2], even[3], odd[3]}, C[1]);
        if (j == 0 || c() == j) y[0] = sums[0], y[1] = sums[3];
      }
      transposed(inputs[i].z).upcast(z);
      transposed(inputs[i].earlier).upcast(earlier);
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const float gate = op_.z.data ? silu_for<T>(z[j]) : 1;
        y[j] = fmaf(fmaf(y[j], kUncut, skip_ * tiles[i].x[j]), gate, earlier[j]);
      }
      const Pair out = transposed(Pair::downcast(y));
      if (kTile * i + g() < rest && first_ + 2 * c() < width_) out.store(y_[inputs[i].token]);
    }
  }

  const DirectionalScan& op_;
  const Job& job_;
  const int width_, rank_;
  const int first_, pair_;  // in the group: the warp's first channel, and that of the lane's pair
  const int channel_;       // g's, among those of all groups
  const bool has_state_;
  const Column<T> x_, dt_, B_, C_, z_, y_;
  float rates_[4] = {}, bias_, skip_, weights_[kHeldRanks / kTile][2];
};

inline constexpr int kMostRelayWarps = 8, kSoloWarps = 4;

template <class T, int kTiles, bool kRelay, bool kOutputs, int kThreads, int kBlocks>
__global__ void __launch_bounds__(kThreads, kBlocks)
    tiled_scan(const __grid_constant__ DirectionalScan op, const __grid_constant__ Plan plan,
               bool vectors) {
  __shared__ float4 batons[kRelay ? kMostRelayWarps : 1][32];
  each_job(op, plan, kOutputs, [&](const Job& job) {
    TiledScan<T, kTiles, kRelay, kOutputs>(op, job).run(vectors, &batons[threadIdx.z][threadIdx.x]);
    // The next direction reads what this one wrote.
    kRelay ? __syncthreads() : __syncwarp();
  });
}

}  // namespace ssmrt::cuda::selective
