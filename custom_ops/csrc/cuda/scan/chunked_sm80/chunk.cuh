// A chunk of the tensor-core scan: 64 rows of one head, on their way from global memory.
//
// A row is a token, or in MIMO one rank of a token; ranks are padded to 1, 2 or 4 rows. Whatever
// lies beyond the sequence, the head or the state is zero in shared memory.
#pragma once

#include "cuda/arch/mma_tile.cuh"
#include "cuda/scan/recurrence.cuh"
#include "cuda/scan/segments.cuh"

namespace ssmrt::cuda {

inline constexpr int kChunkRows = kTileSide;
inline constexpr int kChunkThreads = 128;
inline constexpr int kMostChunkedRanks = 4;

// Each job on a chunk is done by one run of kChunkThreads threads.
__device__ __forceinline__ unsigned chunk_thread() { return threadIdx.x % kChunkThreads; }

// log2 of the rows of a token.
template <class Op>
SSMRT_INLINE int rank_shift_of(const Op& op) {
  return (rank_of(op) > 1) + (rank_of(op) > 2);
}

// The state is covered by kSlabs tiles. When the chunk is done, its output replaces x.
template <int kSlabs>
struct ChunkTiles {
  char x[kTileBytes], B[kSlabs][kTileBytes], C[kSlabs][kTileBytes];
};

struct ChunkWeights {
  float position[kChunkRows];  // log2 of the decay since the start of the chunk
  float entering[kChunkRows];  // that decay: the weight of the state that entered
  float own[kChunkRows];       // a row's weight in its own token's output
  float later[kChunkRows];     // its weight in later ones, before decay
  float leaving[kChunkRows];   // its weight in the state that leaves
  float turn[kChunkRows];      // Mamba-3: pi delta on a token's first row
};

// What a block works on: up to 64 channels of one head, over `length` tokens.
struct ChunkWork {
  int head, group, channel;
  int64_t first;
  int length;
  int rest;  // tokens from `first` to the end of the sequence
};

// Fills `weights`, by one warp. A lane gives the steps of the tokens of two rows, and of the tokens
// after those. It gets back the rows' positions (x, y) and their weights in later rows (z, w).
template <class Op>
__device__ __forceinline__ float4 weigh_rows(ChunkWeights& weights, int rank_shift,
                                             const ScanStep (&steps)[2],
                                             const ScanStep (&next)[2]) {
  const int row = 2 * (threadIdx.x % 32);
  float decay[2], later[2], turn[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const bool opens_token = ((row + i) & ((1 << rank_shift) - 1)) == 0;
    // Nothing survives 2^-64, and a deeper fall would cost the later sums their precision.
    const float fall = kLog2E * steps[i].log_decay;
    decay[i] = opens_token ? (fall < -64.0f ? -64.0f : fall) : 0.0f;
    later[i] = kIsMamba3<Op> ? steps[i].own + (next[i].delta - next[i].own) : steps[i].own;
    turn[i] = opens_token ? kPi * steps[i].delta : 0.0f;
  }

  const float second = warp_inclusive_sum(decay[0] + decay[1]), first = second - decay[1];
  const float last = __shfl_sync(kFullMask, second, 31);
  const auto put = [&](float* to, float a, float b) {
    *reinterpret_cast<float2*>(to + row) = make_float2(a, b);
  };
  put(weights.position, first, second);
  put(weights.entering, approx_exp2(first), approx_exp2(second));
  put(weights.own, steps[0].own, steps[1].own);
  put(weights.later, later[0], later[1]);
  put(weights.leaving, later[0] * approx_exp2(last - first), later[1] * approx_exp2(last - second));
  if constexpr (kIsMamba3<Op>) put(weights.turn, turn[0], turn[1]);
  return make_float4(first, second, later[0], later[1]);
}

// Of a weight for each row of the chunk, the two that meet this thread's sums at[j].
__device__ __forceinline__ float2 column_weights(const float* weights, int j) {
  return reinterpret_cast<const float2*>(weights)[4 * j + threadIdx.x % 4];
}

// The decays and weights between this thread's row, at `position`, and two columns: those of
// register `i` of an operand's 16 x 16 block number `block` on the diagonal.
template <class Op>
__device__ __forceinline__ float2 diagonal_weights(const ChunkWeights& weights, int rank_shift,
                                                   float position, int block, int i) {
  if (i == 2) return make_float2(0, 0);
  const int j = 2 * block + i / 2, lane = threadIdx.x % 32;
  const float2 from = column_weights(weights.position, j), later = column_weights(weights.later, j);
  const float2 by = make_float2(approx_exp2(position - from.x) * later.x,
                                approx_exp2(position - from.y) * later.y);
  if (i == 1) return by;
  // Chosen rather than multiplied by zero: above the diagonal the exponential overflows.
  const float2 own = kIsMamba3<Op> ? column_weights(weights.own, j) : later;
  const int reader = lane / 4 >> rank_shift, left = 2 * (lane % 4) >> rank_shift;
  const int right = (2 * (lane % 4) + 1) >> rank_shift;
  return make_float2(left < reader    ? by.x
                     : left == reader ? own.x
                                      : 0.0f,
                     right < reader    ? by.y
                     : right == reader ? own.y
                                       : 0.0f);
}

// x diag(weights), where the columns of `x` are the rows of the chunk.
template <class T>
__device__ __forceinline__ FragmentA weigh_columns(const FragmentA& x, const float* weights) {
  FragmentA weighted;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const float2 pair = unpack<T>(x.at[i / 4][i % 4]), by = column_weights(weights, i / 2);
    weighted.at[i / 4][i % 4] = pack<T>(pair.x * by.x, pair.y * by.y);
  }
  return weighted;
}

// A chunk's tokens, and the one after them, to which the trapezoid rule looks ahead.
using ChunkSteps = ScanStep[kChunkRows + 1];

// Computes ChunkWeights in three stages, between which the kernel has other work to hide their
// latency. `at` is the chunk's first token within the work.
template <class Op, class T>
class ChunkWeigher {
 public:
  __device__ __forceinline__ ChunkWeigher(const Op& op, const ChunkWork& work, ChunkSteps& steps)
      : op_(op), work_(work), steps_(steps), dt_bias_(dt_bias_of(op, work.head)) {
    if constexpr (!kIsMamba3<Op>) rate_ = op.A[work.head];
  }

  __device__ __forceinline__ void fetch(int at) {
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      dt_[i] = trap_ = A_ = T{};
      if (chunk_thread() >= kThreads) continue;
      const int64_t token = work_.first + min(at + token_of(i), work_.rest - 1);
      dt_[i] = op_.dt.template row<T>(token)[work_.head];
      if constexpr (kIsMamba3<Op>) {
        trap_ = op_.trap.template row<T>(token)[work_.head];
        A_ = op_.A.template row<T>(token)[work_.head];
      }
    }
  }

  __device__ __forceinline__ void store_steps(int at) const {
    if (chunk_thread() >= kThreads) return;
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      const float dt = to_float(dt_[i]) + dt_bias_;
      ScanStep step;
      if constexpr (kIsMamba3<Op>) {
        step = scan_step(op_, dt, to_float(A_), to_float(trap_));
      } else {
        step = scan_step(op_, dt, rate_);
      }
      steps_[token_of(i)] = at + token_of(i) < work_.rest ? step : ScanStep{};
    }
  }

  // By the first warp, two rows to a lane; in Mamba-3, after a barrier.
  __device__ __forceinline__ void weigh(ChunkWeights& weights) const {
    const int shift = rank_shift_of(op_);
    const ScanStep* first = steps_ + (2 * chunk_thread() >> shift);
    const ScanStep* second = steps_ + ((2 * chunk_thread() + 1) >> shift);
    weigh_rows<Op>(weights, shift, {first[0], second[0]}, {first[1], second[1]});
  }

 private:
  // In Mamba-2 the lane that weighs two tokens also makes their steps, which saves a barrier.
  static constexpr int kThreads = kIsMamba3<Op> ? kChunkRows + 1 : 32;
  static constexpr int kTokens = kIsMamba3<Op> ? 1 : 2;  // for each of them

  static __device__ __forceinline__ int token_of(int i) { return kTokens * chunk_thread() + i; }

  const Op& op_;
  const ChunkWork& work_;
  ChunkSteps& steps_;
  float dt_bias_, rate_;
  T dt_[kTokens], trap_, A_;
};

// Fetches rows. A thread owns the same pieces of every tile as in ChunkOutput, so it may refill
// them as soon as it has written them out.
template <class Op, class T, int kSlabs>
class ChunkMover {
 public:
  __device__ __forceinline__ ChunkMover(const Op& op, const ChunkWork& work)
      : op_(op),
        work_(work),
        channel_(work.channel + 8 * piece()),
        column_(work.head * static_cast<int>(op.head_dim) + channel_) {}

  // These two start the copies of the chunk at token `at`.
  __device__ __forceinline__ void fetch_x(int at, ChunkTiles<kSlabs>& tiles) const {
    const int tokens = in_head() ? tokens_at(at) : 0;
    const char* x = address(op_.x, at, column_);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      cp_async(shared_address(tiles.x) + swizzle_offset(row(i), piece()), x + skip(op_.x, i),
               token(i) < tokens && rank(i) < rank_of(op_));
    }
    cp_async_commit();
  }

  template <bool kWithC>
  __device__ __forceinline__ void fetch_projections(int at, ChunkTiles<kSlabs>& tiles) const {
    const int tokens = tokens_at(at), d_state = op_.d_state;
    const int column = work_.group * d_state + 8 * piece();
    const char* B = address(op_.B, at, column);
    const char* C = address(op_.C, at, column);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int offset = swizzle_offset(row(i), piece());
      const unsigned within = rank(i) * static_cast<int>(op_.groups) * d_state * sizeof(T);
      const bool exists = token(i) < tokens && rank(i) < rank_of(op_);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        const bool valid = exists && kTileSide * slab + 8 * piece() < d_state;
        cp_async(shared_address(tiles.B[slab]) + offset,
                 B + (skip(op_.B, i) + within) + kTileSide * sizeof(T) * slab, valid);
        if constexpr (kWithC) {
          cp_async(shared_address(tiles.C[slab]) + offset,
                   C + (skip(op_.C, i) + within) + kTileSide * sizeof(T) * slab, valid);
        }
      }
    }
    cp_async_commit();
  }

  // Loads run one chunk ahead, which covers the latency of L2 but not that of device memory.
  template <bool kWithZ>
  __device__ __forceinline__ void warm_cache(int at) const {
    const int token = chunk_thread() % kChunkRows, column = column_ - 8 * piece();
    if (token >= tokens_at(at)) return;
    const auto warm = [&](const Rows& rows, int from) {
      prefetch_to_l2(rows.row<T>(work_.first + at + token) + from);
    };
    if (chunk_thread() >= kChunkRows) {
      warm(op_.x, column);
    } else {
      if (kWithZ && op_.z.data) warm(op_.z, column);
      if (work_.head % 8 == 0) warm(op_.dt, work_.head);
    }
  }

 private:
  static __device__ __forceinline__ int piece() { return chunk_thread() % 8; }
  static __device__ __forceinline__ int row(int i) { return chunk_thread() / 8 * 4 + i; }
  __device__ __forceinline__ int token(int i) const { return row(i) >> rank_shift_of(op_); }
  __device__ __forceinline__ int rank(int i) const { return i & ((1 << rank_shift_of(op_)) - 1); }
  __device__ __forceinline__ bool in_head() const {
    return channel_ < static_cast<int>(op_.head_dim);
  }

  // This thread's first row of the chunk at token `at`, and the bytes from there to its ith.
  __device__ __forceinline__ const char* address(const Rows& rows, int at, int column) const {
    const uint64_t bytes = uint64_t{static_cast<unsigned>(at + token(0))} * row_bytes(rows);
    return reinterpret_cast<const char*>(rows.row<T>(work_.first) + column) + bytes;
  }

  __device__ __forceinline__ unsigned skip(const Rows& rows, int i) const {
    return (i >> rank_shift_of(op_)) * row_bytes(rows);
  }

  static __device__ __forceinline__ unsigned row_bytes(const Rows& rows) {
    return static_cast<unsigned>(rows.stride) * unsigned{sizeof(T)};
  }

  __device__ __forceinline__ int tokens_at(int at) const {
    return min(work_.length - at, kChunkRows >> rank_shift_of(op_));
  }

  const Op& op_;
  const ChunkWork& work_;
  int channel_, column_;  // of this thread's piece: in its head, and in a token's row
};

}  // namespace ssmrt::cuda
