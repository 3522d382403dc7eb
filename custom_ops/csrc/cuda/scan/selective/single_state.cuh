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
  using Pair = Vector<T, 2>;

  struct alignas(16) Memory {
    float rates[32], biases[32], skips[32];
    Pair weights[kMostSingleStateRank / 16][4][32][2];  // as operands: 16 ranks by 8 channels each
    Transition<T> of_warps[2][kMostSingleStateWarps][32];
  };

  __device__ __forceinline__ SingleStateScan(const DirectionalScan& op, const Job& job,
                                             Memory& memory)
      : op_(op),
        job_(job),
        memory_(memory),
        warp_(__shfl_sync(kFullMask, threadIdx.y, 0)),  // proves that the lanes agree
        width_(op.width),
        rank_(op.dt_rank),
        first_(job.slice * kSingleStateTile),
        // Lanes past the last channel repeat the last vector, and store nothing.
        vector_(min(first_ + 8 * c(), width_ - 8)),
        x_(op.x, op.x_column(job.group) + vector_),
        dt_(op.dt, rank_ ? job.group * rank_ + 2 * c() : job.group * width_ + vector_),
        B_(op.B, job.group),
        C_(op.C, job.group),
        y_({op.y, op.y_stride()}, op.y_column(job.group) + vector_) {
    const int own = channel(threadIdx.x);
    if (warp_ == 0) {
      memory.rates[threadIdx.x] = kLog2E * op.A[own];
      memory.biases[threadIdx.x] = op.dt_bias ? op.dt_bias[own] : 0;
      memory.skips[threadIdx.x] = op.D ? op.D[own] : 0;
    }
#pragma unroll 1
    for (int half = warp_; half / 2 * 16 < rank_; half += blockDim.y) {
      const int from = 8 * half + 2 * c();
      float pairs[4][2] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = channel(g() / 2 * 8 + 2 * i + g() % 2);
        if (from < rank_) load_floats(op.dt_weight + (row * rank_ + from), pairs[i]);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        memory.weights[half / 2][i][threadIdx.x][half % 2] = Pair::downcast(pairs[i]);
      }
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
      const int warps = min(blockDim.y, (job_.end - at - 1) / kSingleStateTile + 1);
      const int position = at + kSingleStateTile * warp_ + 4 * g();
      Run run;
      if (warp_ < warps) {
        scan_alone(position, run);
        join_lanes(run.so_far, memory_.of_warps[parity][warp_]);
      }
      __syncthreads();
      float entering = 0;
#pragma unroll 1
      for (int warp = 0; warp < warps; ++warp) {
        const Transition<T> whole = memory_.of_warps[parity][warp][threadIdx.x];
        if (warp == warp_) entering = S[0];
        S[0] = whole(S[0]);
        kept[0] *= whole.decay.factor();
      }
      if (has_outputs && warp_ < warps) write(position, entering, run);
    }
    if (warp_ > 0 || first_ + threadIdx.x >= width_) return;
    const int own = channel(threadIdx.x);
    has_outputs ? job_.store_state(own, S) : job_.store_partial(own, S, kept);
  }

 private:
  using Eight = Vector<T, 8>;

  // A lane's four tokens. Their outputs are y + gains S, where S is the state before the first.
  struct Run {
    int tokens[4];
    float y[4][8], gains[4][8];
    Transition<T> so_far[8];  // up to the last of them
  };

  static __device__ __forceinline__ int g() { return threadIdx.x / 4; }
  static __device__ __forceinline__ int c() { return threadIdx.x % 4; }

  // The block's channel number `place`, among those of all groups.
  __device__ __forceinline__ int channel(int place) const { return job_.channel(first_ + place); }

  // Token t of channel e is at [t / 2][e / 2][t % 2 * 2 + e % 2], as in the tensor cores' sums.
  __device__ __forceinline__ void load_dt(const int (&tokens)[4], float (&dt)[2][4][4]) const {
    float biases[8];
    load_floats(memory_.biases + 8 * c(), biases);
#pragma unroll
    for (int i = 0; i < 32; ++i) dt[i / 16][i / 4 % 4][i % 4] = biases[i / 4 % 4 * 2 + i % 2];
    if (!rank_) {
#pragma unroll
      for (int t = 0; t < 4; ++t) {
        float given[8];
        load_floats(dt_[tokens[t]], given);
#pragma unroll
        for (int e = 0; e < 8; ++e) dt[t / 2][e / 2][t % 2 * 2 + e % 2] += given[e];
      }
    }
    // Two steps of 16 ranks share the latency of their loads.
#pragma unroll 1
    for (int first = 0; 16 * first < rank_; first += 2) {
      Pair low_rank[2][2][4] = {};
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int from = 16 * first + 8 * (i / 4), t = i % 4;
        if (from + 2 * c() >= rank_) continue;
        low_rank[i / 8][t / 2][i / 4 % 2 * 2 + t % 2] = Pair::load(dt_[tokens[t]] + from);
      }
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int step = i / 8, channels = i / 2 % 4;
        if (step > 0 && 16 * (first + step) >= rank_) break;
        project_ranks<T>(dt[i % 2][channels], low_rank[step][i % 2],
                         memory_.weights[first + step][channels][threadIdx.x]);
      }
    }
  }

  // Scans the lane's tokens from a state of zero.
  __device__ __forceinline__ void scan_alone(int position, Run& run) const {
    Eight xs[4];
    T B[4], C[4];
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      const int token = run.tokens[t] = job_.token(position + t);
      xs[t] = Eight::load(x_[token]);
      B[t] = *B_[token];
      C[t] = *C_[token];
    }
    float dt[2][4][4], rates[8], skips[8];
    load_dt(run.tokens, dt);
    load_floats(memory_.rates + 8 * c(), rates);
    load_floats(memory_.skips + 8 * c(), skips);
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      // A time step of zero leaves the tokens past the end without effect.
      const bool exists = position + t < job_.end;
      const float writer = to_float(B[t]), reader = to_float(C[t]);
      float x[8];
      xs[t].upcast(x);
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const float raw = dt[t / 2][e / 2][t % 2 * 2 + e % 2], soft = softplus_for<T>(raw);
        const float delta = !exists ? 0 : op_.dt_softplus ? soft : raw;
        const Transition<T> step = {Decay<T>::of(delta * rates[e]), delta * x[e] * writer};
        Transition<T>& so_far = run.so_far[e];
        so_far = t == 0 ? step : so_far.then(step);
        run.y[t][e] = fmaf(so_far.added, reader, skips[e] * x[e]);
        run.gains[t][e] = so_far.decay.factor() * reader;
      }
    }
  }

  // Extends `so_far` back to the warp's first token, and leaves that of all its tokens in `whole`.
  static __device__ __forceinline__ void join_lanes(Transition<T> (&so_far)[8],
                                                    Transition<T>* whole) {
#pragma unroll
    for (int e = 0; e < 8; ++e) {
#pragma unroll
      for (int lanes = 4; lanes < 32; lanes *= 2) {
        const Transition<T> before = {{__shfl_up_sync(kFullMask, so_far[e].decay.value, lanes)},
                                      __shfl_up_sync(kFullMask, so_far[e].added, lanes)};
        if (threadIdx.x >= lanes) so_far[e] = before.then(so_far[e]);
      }
    }
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      if (g() == 7) whole[8 * c() + e] = so_far[e];
    }
  }

  // `entering` is the state of channel threadIdx.x before the warp's first token.
  __device__ __forceinline__ void write(int position, float entering, Run& run) const {
    Eight earlier[4];
    if (job_.adds_to_y()) {
#pragma unroll
      for (int t = 0; t < 4; ++t) earlier[t] = Eight::load(y_[run.tokens[t]]);
    }
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const float first = __shfl_sync(kFullMask, entering, 8 * c() + e);
      const float before = __shfl_up_sync(kFullMask, run.so_far[e](first), 4);
#pragma unroll
      for (int t = 0; t < 4; ++t) run.y[t][e] += run.gains[t][e] * (g() == 0 ? first : before);
    }
    const auto with_each = [&](auto load, auto combine) {
#pragma unroll
      for (int t = 0; t < 4; ++t) {
        float other[8];
        load(t).upcast(other);
#pragma unroll
        for (int e = 0; e < 8; ++e) run.y[t][e] = combine(run.y[t][e], other[e]);
      }
    };
    if (job_.adds_to_y()) {
      with_each([&](int t) { return earlier[t]; }, [](float y, float more) { return y + more; });
    }
    if (job_.is_gated()) {
      const Column<T> z(op_.z, op_.y_column(job_.group) + vector_);
      with_each([&](int t) { return Eight::load(z[run.tokens[t]]); },
                [](float y, float gate) { return y * silu_for<T>(gate); });
    }
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      if (position + t < job_.end && first_ + 8 * c() < width_)
        store_floats(y_[run.tokens[t]], run.y[t]);
    }
  }

  const DirectionalScan& op_;
  const Job& job_;
  Memory& memory_;
  const int warp_, width_, rank_;
  const int first_, vector_;  // in the group: the block's first channel, and the lane's
  const Column<T> x_, dt_, B_, C_, y_;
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
