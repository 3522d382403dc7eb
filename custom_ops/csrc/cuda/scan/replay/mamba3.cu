// Mamba-3 on a ring.
//
// A block owns one head, in registers. Its warps stage the ring's entries and the new tokens in
// shared memory, and then rotate the new keys and queries, each by the angles up to its token. The
// block takes the entries in order, and a warp finishes each token's output. Reading the state
// bounds a SISO step of one token, and the FMA rate anything more.
#include "cuda/arch/pdl.cuh"
#include "cuda/scan/recurrence.cuh"
#include "cuda/scan/replay/kernels.h"
#include "cuda/scan/replay/state_tile.cuh"

namespace ssmrt::cuda::replay {
namespace {

using Tile = StateTile<16>;
constexpr int kWidth = Tile::kColumns, kRows = Tile::kBlockRows, kMostPairs = kWidth / 2;
static_assert(kWidth == kMostMamba3State && kRows == kMostMamba3HeadDim);

// Both are followed by a row for each rank: of the entry's keys, or of the token's Rank.
struct Entry {
  // As in the ring. `carry` is the weight with which the token before is added again.
  float decay_less_1, own, carry, delta, angles[kMostPairs];
  float x[kRows];
};
struct Token {
  float rates[kMostPairs], z[kRows];
};
struct Rank {
  float query[kWidth], output[kRows];
};
struct Factors {
  float x[kMostMamba3Rank][kRows], z[kMostMamba3Rank][kRows], o[kMostMamba3Rank][kRows];
};

SSMRT_INLINE int entry_bytes(int rank) { return sizeof(Entry) + rank * kWidth * sizeof(float); }
SSMRT_INLINE int token_bytes(int rank) { return sizeof(Token) + rank * sizeof(Rank); }

template <class T>
class Mamba3Replay {
 public:
  __device__ __forceinline__ Mamba3Replay(const Replay<Mamba3Scan>& problem, RingCursor cursor,
                                          int head)
      : op_(problem.op), ring_(problem.ring), cursor_(cursor), head_(head), rank_(op_.rank) {}

  __device__ __forceinline__ void run() {
    const int held = cursor_.held, length = cursor_.length, warp = warp_of_block();
    const int own_token = kWarps - 1 - warp;
    const int64_t at = head_ * op_.head_dim * op_.d_state;
    Tile tile(op_.head_dim, op_.d_state);
    tile.fetch(static_cast<const float*>(op_.state.in) + cursor_.slot * op_.state.row_size + at,
               cursor_.is_fresh);
    if (warp == 0) fetch_small_states();
    if (warp < held) fetch_entry(warp);
    cp_async_commit();
    const Recurrence<Mamba3Scan> recurrence(op_, head_);
    const float skip = recurrence.skip(op_, head_, 0);
    stage_factors();

    pdl_wait();
    pdl_launch_dependents();
    if (own_token < length) stage_token(own_token, recurrence);
    cp_async_wait();
    __syncthreads();
    if (own_token < length) rotate_token(own_token);
    __syncthreads();
    if (cursor_.checkpoint != RingCursor::kDeferred) store_small_states();

    tile.unpack();
#pragma unroll 1
    for (int i = 0, t = -held; t < length; ++i, ++t) {
      add_terms(tile, i - 1, entry(i).carry);
      tile.decay(entry(i).decay_less_1);
      add_terms(tile, i, entry(i).own);
      if (cursor_.writes_after(t)) tile.store(cursor_.after(op_.state) + at);
#pragma unroll 1
      for (int r = 0; t >= 0 && r < rank_; ++r) {
        const float output = tile.read(ranks(t)[r].query);
        if (tile.writes_own_row()) ranks(t)[r].output[tile.own_row()] = output;
      }
    }
    __syncthreads();
    if (own_token < length) write_output(own_token, skip);
  }

 private:
  // Entry -1 is the checkpoint's last token.
  __device__ __forceinline__ Factors& factors() const {
    return *reinterpret_cast<Factors*>(shared_memory());
  }
  __device__ __forceinline__ Entry& entry(int i) const {
    return *reinterpret_cast<Entry*>(shared_memory() + sizeof(Factors) +
                                     (i + 1) * entry_bytes(rank_));
  }
  __device__ __forceinline__ float* key(int i, int r) const {
    return reinterpret_cast<float*>(&entry(i) + 1) + r * kWidth;
  }
  __device__ __forceinline__ Token& token(int t) const {
    char* const first = reinterpret_cast<char*>(&entry(kRingTokens + ring_.max_length));
    return *reinterpret_cast<Token*>(first + t * token_bytes(rank_));
  }
  __device__ __forceinline__ Rank* ranks(int t) const {
    return reinterpret_cast<Rank*>(&token(t) + 1);
  }
  __device__ __forceinline__ float* in_ring(RingField field, int i) const {
    return ring_.entry(cursor_, field, head_, i);
  }
  __device__ __forceinline__ int64_t key_state_at(int r) const {
    return (r * op_.heads + head_) * op_.d_state;
  }

  __device__ __forceinline__ void fetch_small_states() const {
    const auto before = [&](const State& state, int64_t at) {
      return cursor_.is_fresh ? nullptr : cursor_.before(state) + at;
    };
    fetch_floats<kMostPairs>(entry(-1).angles, before(op_.angle_state, head_ * op_.pairs),
                             op_.pairs);
    fetch_floats<kRows>(entry(-1).x, before(op_.x_state, head_ * op_.head_dim), op_.head_dim);
#pragma unroll 1
    for (int r = 0; r < rank_; ++r) {
      fetch_floats<kWidth>(key(-1, r), before(op_.k_state, key_state_at(r)), op_.d_state);
    }
  }

  __device__ __forceinline__ void fetch_entry(int i) const {
    fetch_floats<kMamba3Angles + kMostPairs>(&entry(i).decay_less_1, in_ring(ring_.gates, i),
                                             ring_.gates.width);
    fetch_floats<kRows>(entry(i).x, in_ring(ring_.values, i), op_.head_dim);
#pragma unroll 1
    for (int r = 0; r < rank_; ++r) {
      fetch_key<kWidth>(key(i, r), in_ring(ring_.keys, i) + r * op_.d_state, op_.d_state);
    }
  }

  __device__ __forceinline__ void stage_factors() const {
    const int r = threadIdx.x / kRows, p = threadIdx.x % kRows, biases = rank_ * op_.d_state;
    if (32 * threadIdx.x < biases) {
      prefetch_to_l2(op_.B_bias + head_ * biases + 32 * threadIdx.x);
      prefetch_to_l2(op_.C_bias + head_ * biases + 32 * threadIdx.x);
    }
    if (r >= rank_) return;
    const auto factor = [&](const float* from) {
      return p < op_.head_dim ? mimo_factor(op_, from, head_, r, p) : 0.0f;
    };
    const bool is_weighted = op_.norm_weight && p < op_.head_dim;
    const float x = factor(op_.mimo_x), z = factor(op_.mimo_z), o = factor(op_.mimo_o);
    factors().o[r][p] = is_weighted ? o * op_.norm_weight[head_ * op_.head_dim + p] : o;
    factors().x[r][p] = x;
    factors().z[r][p] = z;
  }

  // All but the rotation.
  __device__ __forceinline__ void stage_token(int t,
                                              const Recurrence<Mamba3Scan>& recurrence) const {
    const int lane = threadIdx.x % 32, i = cursor_.held + t, d_state = op_.d_state;
    const auto input = [&](const Rows& rows, int64_t column, bool wanted = true) {
      return wanted ? rows.row<T>(cursor_.token + t)[column] : T{};
    };
    const T dt = input(op_.dt, head_), A = input(op_.A, head_), trap = input(op_.trap, head_);
    T x[2], z[2], rates[2];
#pragma unroll
    for (int half = 0, p = lane; half < 2; ++half, p += 32) {
      x[half] = input(op_.x, head_ * op_.head_dim + p, p < op_.head_dim);
      z[half] = input(op_.z, head_ * op_.head_dim + p, p < op_.head_dim && op_.z.data);
      rates[half] =
          input(op_.angles, (op_.angles_per_head ? head_ * op_.pairs : 0) + p, p < op_.pairs);
    }
    const int groups = op_.groups, group = head_ / (static_cast<int>(op_.heads) / groups);
#pragma unroll 1
    for (int r = 0; r < rank_; ++r) {
      T B[kWidth / 32], C[kWidth / 32];
      float B_bias[kWidth / 32], C_bias[kWidth / 32];
      const int column = (r * groups + group) * d_state, bias = (head_ * rank_ + r) * d_state;
#pragma unroll
      for (int j = 0, n = lane; j < kWidth / 32; ++j, n += 32) {
        B[j] = input(op_.B, column + n, n < d_state), C[j] = input(op_.C, column + n, n < d_state);
        B_bias[j] = n < d_state ? op_.B_bias[bias + n] : 0;
        C_bias[j] = n < d_state ? op_.C_bias[bias + n] : 0;
      }
#pragma unroll
      for (int j = 0, n = lane; j < kWidth / 32; ++j, n += 32) {
        key(i, r)[n] = to_float(B[j]) + B_bias[j];
        ranks(t)[r].query[n] = to_float(C[j]) + C_bias[j];
      }
    }
#pragma unroll
    for (int half = 0, p = lane; half < 2; ++half, p += 32) {
      entry(i).x[p] = to_float(x[half]);
      token(t).z[p] = to_float(z[half]);
      token(t).rates[p] = kPi * tanhf(to_float(rates[half]));
    }
    const Coefficients step = recurrence.discretize({to_float(dt), to_float(A), to_float(trap)});
    if (lane > 0) return;
    store_floats(&entry(i).decay_less_1,
                 {expm1f(step.log_decay), step.gamma, step.delta - step.gamma, step.delta});
  }

  // It also puts the finished entry into the ring.
  __device__ __forceinline__ void rotate_token(int t) const {
    const int lane = threadIdx.x % 32, held = cursor_.held, i = held + t, d_state = op_.d_state;
#pragma unroll 1
    for (int pair = lane; pair < op_.pairs; pair += 32) {
      float angle = entry(held - 1).angles[pair], sine, cosine;
#pragma unroll 1
      for (int s = 0; s <= t; ++s) {
        angle = wrap_angle(fmaf(token(s).rates[pair], entry(held + s).delta, angle));
      }
      entry(i).angles[pair] = angle;
      sincospif(angle * (1 / kPi), &sine, &cosine);
      const int low = op_.interleaved ? 2 * pair : pair,
                high = low + (op_.interleaved ? 1 : d_state / 2);
#pragma unroll 1
      for (int row = 0; row < 2 * rank_; ++row) {
        float* const u = row % 2 ? ranks(t)[row / 2].query : key(i, row / 2);
        const float a = u[low], b = u[high];
        u[low] = a * cosine - b * sine;
        u[high] = b * cosine + a * sine;
      }
    }
    if (!cursor_.keeps(t)) return;
    __syncwarp();
    copy<32>(in_ring(ring_.gates, i), &entry(i).decay_less_1, ring_.gates.width);
    copy<32>(in_ring(ring_.values, i), entry(i).x, op_.head_dim);
#pragma unroll 1
    for (int r = 0; r < rank_; ++r)
      copy<32>(in_ring(ring_.keys, i) + r * d_state, key(i, r), d_state);
  }

  template <int kThreads>
  static __device__ __forceinline__ void copy(float* to, const float* from, int count) {
#pragma unroll 1
    for (int i = threadIdx.x % kThreads; i < count; i += kThreads) to[i] = from[i];
  }

  __device__ __forceinline__ void store_small_states() const {
    constexpr int kThreads = 32 * kWarps;
    const int last = cursor_.held + cursor_.checkpoint - 1;
    copy<kThreads>(cursor_.after(op_.angle_state) + head_ * op_.pairs, entry(last).angles,
                   op_.pairs);
    copy<kThreads>(cursor_.after(op_.x_state) + head_ * op_.head_dim, entry(last).x, op_.head_dim);
#pragma unroll 1
    for (int r = 0; r < rank_; ++r) {
      copy<kThreads>(cursor_.after(op_.k_state) + key_state_at(r), key(last, r), op_.d_state);
    }
  }

  __device__ __forceinline__ void add_terms(Tile& tile, int i, float weight) const {
    float x[4];
    load_floats(entry(i).x + tile.first_row(), x);
#pragma unroll 1
    for (int r = 0; r < rank_; ++r) {
      float values[4];
      load_floats(factors().x[r] + tile.first_row(), values);
#pragma unroll
      for (int row = 0; row < 4; ++row) values[row] *= weight * x[row];
      tile.add(values, key(i, r));
    }
  }

  // The skip, the norm, the gate and the sum over ranks, with two channels in each lane.
  __device__ __forceinline__ void write_output(int t, float skip) const {
    const int lane = threadIdx.x % 32, head_dim = op_.head_dim;
    float y[2] = {};
#pragma unroll 1
    for (int r = 0; r < rank_; ++r) {
      float o[2];
#pragma unroll
      for (int half = 0, p = lane; half < 2; ++half, p += 32) {
        const float value = factors().x[r][p] * entry(cursor_.held + t).x[p];
        o[half] = p < head_dim ? fmaf(skip, value, ranks(t)[r].output[p]) : 0.0f;
      }
      const float squares = o[0] * o[0] + o[1] * o[1];
      const float inverse = op_.norm_weight ? rsqrtf(warp_sum(squares) / head_dim + op_.eps) : 1.0f;
#pragma unroll
      for (int half = 0, p = lane; half < 2; ++half, p += 32) {
        const float gate = op_.z.data ? silu(token(t).z[p] * factors().z[r][p]) : 1.0f;
        y[half] = fmaf(o[half] * inverse, factors().o[r][p] * gate, y[half]);
      }
    }
    T* const to = static_cast<T*>(op_.y) + ((cursor_.token + t) * op_.heads + head_) * head_dim;
    if (lane < head_dim) to[lane] = from_float<T>(y[0]);
    if (lane + 32 < head_dim) to[lane + 32] = from_float<T>(y[1]);
  }

  const Mamba3Scan& op_;
  const Ring& ring_;
  const RingCursor cursor_;
  const int head_, rank_;
};

template <class T>
__global__ void __launch_bounds__(32 * kWarps, 3)
    mamba3_replay(const __grid_constant__ Replay<Mamba3Scan> problem, bool is_one_wave) {
  if (is_one_wave) pdl_launch_dependents();
  const unsigned heads = problem.op.heads;
  const RingCursor cursor = cursor_of(problem.ring, blockIdx.x / heads);
  if (cursor.is_idle()) return pdl_wait();
  Mamba3Replay<T>(problem, cursor, blockIdx.x % heads).run();
}

}  // namespace

void run_tokens(const Replay<Mamba3Scan>& problem, const Context& context) {
  const int rank = problem.op.rank, max_length = problem.ring.max_length;
  const int64_t blocks = problem.ring.count * problem.op.heads;
  const size_t shared = sizeof(Factors) + (1 + kRingTokens + max_length) * entry_bytes(rank) +
                        max_length * token_bytes(rank);
  with_type(problem.op.type, [&](auto type) {
    launch_pdl(mamba3_replay<decltype(type)>, blocks, 32 * kWarps, shared, context, problem,
               blocks <= 3 * context.device().sm_count);
  });
}

}  // namespace ssmrt::cuda::replay
