// The selective scan for a state of one element, as in VMamba: a parallel scan along time.
//
// A block owns 32 channels, and its warps take consecutive runs of 32 tokens. Lane (g, c) =
// (lane / 4, lane % 4) holds channels 8c to 8c + 7 of tokens 4g to 4g + 3, which is how the tensor
// cores leave the projection of dt. It combines its four tokens, the lanes combine theirs by
// shuffles and the warps through shared memory. Instruction issue bounds the kernel.
#pragma once

#include "cuda/scan/selective/arithmetic.cuh"
#include "cuda/scan/selective/job.cuh"

namespace ssmrt::cuda::selective {

inline constexpr int kSingleStateTile = 32;  // a warp's channels, and its tokens in a round
inline constexpr int kMostSingleStateWarps = 8, kMostSingleStateRank = 64;

// What some tokens do to the state.
template <class T>
struct alignas(8) Transition {
  Decay<T> decay;
  float added;

  __device__ __forceinline__ float operator()(float state) const {
    return decay.step(state, added);
  }
  __device__ __forceinline__ Transition then(const Transition& next) const {
    return {decay.then(next.decay), next(added)};
  }
};

template <class T>
class SingleStateScan {
 public:
  struct alignas(16) Memory {
    float rates[32], biases[32], skips[32];
    float2 weights[kMostSingleStateRank / 8][4][32];  // as operands: 8 ranks by 8 channels each
    Transition<T> of_warps[2][kMostSingleStateWarps][32];
  };

  __device__ __forceinline__ SingleStateScan(const DirectionalScan& op, const Job& job,
                                             Memory& memory)
      : op_(op),
        job_(job),
        memory_(memory),
        width_(op.width),
        rank_(op.dt_rank),
        first_(job.slice * kSingleStateTile),
        // Lanes past the last channel repeat the last vector, and store nothing.
        vector_(min(first_ + 8 * c(), width_ - 8)) {
    const int own = channel(threadIdx.x);
    if (threadIdx.y == 0) {
      memory.rates[threadIdx.x] = kLog2E * op.A[own];
      memory.biases[threadIdx.x] = op.dt_bias ? op.dt_bias[own] : 0;
      memory.skips[threadIdx.x] = op.D ? op.D[own] : 0;
    }
#pragma unroll 4
    for (int i = threadIdx.y; i / 4 * 8 < rank_; i += blockDim.y) {
      const int row = channel(g() / 2 * 8 + i % 4 * 2 + g() % 2), from = i / 4 * 8 + 2 * c();
      float pair[2] = {};
      if (from < rank_) load_floats(op.dt_weight + row * rank_ + from, pair);
      memory.weights[i / 4][i % 4][threadIdx.x] = {before_mma<T>(pair[0]), before_mma<T>(pair[1])};
    }
    __syncthreads();
  }

  __device__ __forceinline__ void run(bool has_outputs) const {
    pdl_wait();
    // Between rounds, lane l of every warp keeps the state of channel l.
    float S[1] = {}, kept[1] = {1};
    job_.load_state(channel(threadIdx.x), has_outputs, S);
    int parity = 0;
    for (int at = job_.begin; at < job_.end; at += kSingleStateTile * blockDim.y, parity ^= 1) {
      const int position = at + kSingleStateTile * threadIdx.y + 4 * g();
      Token tokens[4];
      Transition<T> steps[4][8], so_far[8];
      discretize(position, tokens, steps);
      combine(steps, so_far);
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        if (g() == 7) memory_.of_warps[parity][threadIdx.y][8 * c() + e] = so_far[e];
      }
      __syncthreads();
      float entering = 0;
#pragma unroll 1
      for (int warp = 0; warp < blockDim.y; ++warp) {
        const Transition<T> whole = memory_.of_warps[parity][warp][threadIdx.x];
        if (warp == threadIdx.y) entering = S[0];
        S[0] = whole(S[0]);
        kept[0] *= whole.decay.factor();
      }
      if (has_outputs) write(position, entering, tokens, steps, so_far);
    }
    if (threadIdx.y > 0 || first_ + threadIdx.x >= width_) return;
    const int own = channel(threadIdx.x);
    has_outputs ? job_.store_state(own, S) : job_.store_partial(own, S, kept);
  }

 private:
  using Eight = Vector<T, 8>;

  struct Token {
    int index;
    Eight x;
    T C;
  };

  static __device__ __forceinline__ int g() { return threadIdx.x / 4; }
  static __device__ __forceinline__ int c() { return threadIdx.x % 4; }

  // The block's channel number `place`, among those of all groups.
  __device__ __forceinline__ int channel(int place) const {
    return job_.group * width_ + min(first_ + place, width_ - 1);
  }

  // Adds the projection of the tokens' dt to theirs. Three steps share the latency of their loads.
  __device__ __forceinline__ void project(const Token (&tokens)[4], float (&dt)[4][8]) const {
    const Column<T> low_rank(op_.dt, job_.group * rank_ + 2 * c());
#pragma unroll 1
    for (int first = 0; 8 * first < rank_; first += 3) {
      Vector<T, 2> pairs[3][4] = {};
#pragma unroll
      for (int i = 0; i < 12; ++i) {
        const int from = 8 * (first + i / 4);
        if (from + 2 * c() >= rank_) continue;
        pairs[i / 4][i % 4] = Vector<T, 2>::load(low_rank[tokens[i % 4].index] + from);
      }
#pragma unroll
      for (int step = 0; step < 3; ++step) {
        if (8 * (first + step) >= rank_) break;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const int t = i % 2 * 2, e = i / 2 * 2;
          const float2 weights = memory_.weights[first + step][i / 2][threadIdx.x];
          float even[2], odd[2], sums[] = {dt[t][e], dt[t][e + 1], dt[t + 1][e], dt[t + 1][e + 1]};
          pairs[step][t].upcast(even);
          pairs[step][t + 1].upcast(odd);
          mma_for<T>(sums, {even[0], odd[0], even[1], odd[1]}, {weights.x, weights.y});
#pragma unroll
          for (int k = 0; k < 4; ++k) dt[t + k / 2][e + k % 2] = sums[k];
        }
      }
    }
  }

  // A time step of zero leaves the tokens past the end without effect.
  __device__ __forceinline__ void discretize(int position, Token (&tokens)[4],
                                             Transition<T> (&steps)[4][8]) const {
    T B[4];
    float dt[4][8], rates[8];
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      const int index = job_.token(position + t);
      tokens[t] = {index, Eight::load(Column<T>(op_.x, op_.x_column(job_.group) + vector_)[index]),
                   *Column<T>(op_.C, job_.group)[index]};
      B[t] = *Column<T>(op_.B, job_.group)[index];
      load_floats(memory_.biases + 8 * c(), dt[t]);
    }
    if (rank_) {
      project(tokens, dt);
    } else {
#pragma unroll
      for (int t = 0; t < 4; ++t) {
        float given[8];
        load_floats(Column<T>(op_.dt, job_.group * width_ + vector_)[tokens[t].index], given);
#pragma unroll
        for (int e = 0; e < 8; ++e) dt[t][e] += given[e];
      }
    }
    if (op_.dt_softplus) {
#pragma unroll
      for (int i = 0; i < 32; ++i) dt[i / 8][i % 8] = softplus_for<T>(dt[i / 8][i % 8]);
    }
    load_floats(memory_.rates + 8 * c(), rates);
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      float x[8];
      tokens[t].x.upcast(x);
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const float delta = position + t < job_.end ? dt[t][e] : 0;
        steps[t][e] = {Decay<T>::of(delta * rates[e]), delta * x[e] * to_float(B[t])};
      }
    }
  }

  // What the warp's tokens do, up to this lane's last.
  static __device__ __forceinline__ void combine(const Transition<T> (&steps)[4][8],
                                                 Transition<T> (&so_far)[8]) {
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      so_far[e] = steps[0][e].then(steps[1][e]).then(steps[2][e]).then(steps[3][e]);
#pragma unroll
      for (int lanes = 4; lanes < 32; lanes *= 2) {
        const Transition<T> before = {{__shfl_up_sync(kFullMask, so_far[e].decay.value, lanes)},
                                      __shfl_up_sync(kFullMask, so_far[e].added, lanes)};
        if (threadIdx.x >= lanes) so_far[e] = before.then(so_far[e]);
      }
    }
  }

  // `entering` is the state of channel threadIdx.x before the warp's first token.
  __device__ __forceinline__ void write(int position, float entering, const Token (&tokens)[4],
                                        const Transition<T> (&steps)[4][8],
                                        const Transition<T> (&so_far)[8]) const {
    const int column = op_.y_column(job_.group) + vector_;
    const Column<T> ys(op_.y, op_.y_stride(), column);
    Eight earlier[4] = {};
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      if (job_.adds_to_y()) earlier[t] = Eight::load(ys[tokens[t].index]);
    }
    float S[8], skips[8];
    load_floats(memory_.skips + 8 * c(), skips);
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const float first = __shfl_sync(kFullMask, entering, 8 * c() + e);
      const float before = __shfl_up_sync(kFullMask, so_far[e](first), 4);
      S[e] = g() == 0 ? first : before;
    }
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      float y[8], other[8];
      tokens[t].x.upcast(y);
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        S[e] = steps[t][e](S[e]);
        y[e] = fmaf(S[e], to_float(tokens[t].C), skips[e] * y[e]);
      }
      if (op_.z.data) {
        load_floats(Column<T>(op_.z, column)[tokens[t].index], other);
#pragma unroll
        for (int e = 0; e < 8; ++e) y[e] *= silu_for<T>(other[e]);
      }
      earlier[t].upcast(other);
#pragma unroll
      for (int e = 0; e < 8; ++e) y[e] += other[e];
      if (position + t < job_.end && first_ + 8 * c() < width_) store_floats(ys[tokens[t].index], y);
    }
  }

  const DirectionalScan& op_;
  const Job& job_;
  Memory& memory_;
  const int width_, rank_;
  const int first_, vector_;  // in the group: the block's first channel, and the lane's
};

// A block is (lanes, warps).
template <class T>
__global__ void __launch_bounds__(32 * kMostSingleStateWarps, kIsFp32<T> ? 1 : 2)
    single_state_scan(const __grid_constant__ DirectionalScan op, const __grid_constant__ Plan plan,
                      bool has_outputs) {
  __shared__ typename SingleStateScan<T>::Memory memory;
  each_job(op, plan, has_outputs, [&](const Job& job) {
    SingleStateScan<T>(op, job, memory).run(has_outputs);
    __syncthreads();  // the next direction reads what this one wrote, and replaces its weights
  });
}

}  // namespace ssmrt::cuda::selective
