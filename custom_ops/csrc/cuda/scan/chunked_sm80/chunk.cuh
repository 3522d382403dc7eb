// A chunk of the tensor-core scans: 64 rows of one head, their weights, and their loads.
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

// This thread's number in its warpgroup. Each job on a chunk is done by one warpgroup.
__device__ __forceinline__ unsigned chunk_thread() { return threadIdx.x % kChunkThreads; }

// log2 of the number of rows that a token takes.
template <class Op>
SSMRT_INLINE int rank_shift_of(const Op& op) {
  return (Recurrence<Op>::rank(op) > 1) + (Recurrence<Op>::rank(op) > 2);
}

// A slab is 64 elements of d_state. When the chunk is done, its output replaces x.
template <int kSlabs>
struct ChunkTiles {
  char x[kTileBytes], B[kSlabs][kTileBytes], C[kSlabs][kTileBytes];
};

// The scalars of each row of a chunk.
struct ChunkWeights {
  float position[kChunkRows];    // log2 of the decay since the start of the chunk
  float entering[kChunkRows];    // that decay, which weighs the entering state
  float own[kChunkRows];         // a row's weight in its own token's output
  float later[kChunkRows];       // its weight in later outputs, before decay
  float leaving[kChunkRows];     // its weight in the leaving state
  float angle_rate[kChunkRows];  // kRotary: pi delta, on a token's first row
};

// What a block works on: up to 64 channels of one head, over `length` tokens.
struct ChunkWork {
  int head, group, channel;
  int64_t first;
  int length;
  int rest;             // tokens from `first` to the end of the sequence
  int first_state = 0;  // where its part of d_state starts
};

// One warp fills `weights`. A lane passes the coefficients of its two rows' tokens, and of the
// tokens after those. It gets back the rows' `position` in x and y, and their `later` in z and w.
template <class Op>
__device__ __forceinline__ float4 weigh_rows(ChunkWeights& weights, int rank_shift,
                                             const Coefficients (&steps)[2],
                                             const Coefficients (&next)[2]) {
  const int row = 2 * (threadIdx.x % 32);
  float decay[2], later[2], rate[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const bool opens_token = ((row + i) & ((1 << rank_shift) - 1)) == 0;
    // A decay of 2^-64 already erases the state. A smaller one would cost the prefix sum precision.
    const float log2_decay = kLog2E * steps[i].log_decay;
    decay[i] = opens_token ? (log2_decay < -64.0f ? -64.0f : log2_decay) : 0.0f;
    later[i] = Recurrence<Op>::kTrapezoid ? steps[i].gamma + (next[i].delta - next[i].gamma)
                                          : steps[i].gamma;
    rate[i] = opens_token ? kPi * steps[i].delta : 0.0f;
  }

  const float second = warp_inclusive_sum(decay[0] + decay[1]), first = second - decay[1];
  const float last = __shfl_sync(kFullMask, second, 31);
  const auto put = [&](float* to, float a, float b) {
    *reinterpret_cast<float2*>(to + row) = make_float2(a, b);
  };
  put(weights.position, first, second);
  put(weights.entering, approx_exp2(first), approx_exp2(second));
  put(weights.own, steps[0].gamma, steps[1].gamma);
  put(weights.later, later[0], later[1]);
  put(weights.leaving, later[0] * approx_exp2(last - first), later[1] * approx_exp2(last - second));
  if constexpr (Recurrence<Op>::kRotary) put(weights.angle_rate, rate[0], rate[1]);
  return make_float4(first, second, later[0], later[1]);
}

// `weights` has a value for each column of an Accumulator. Returns this thread's two in at[j].
__device__ __forceinline__ float2 column_weights(const float* weights, int j) {
  return reinterpret_cast<const float2*>(weights)[4 * j + threadIdx.x % 4];
}

// Two elements of the causal decay mask: those in register `i` of the 16 x 16 block number `block`
// on the diagonal. `position` is that of this thread's row.
template <class Op>
__device__ __forceinline__ float2 diagonal_weights(const ChunkWeights& weights, int rank_shift,
                                                   float position, int block, int i) {
  if (i == 2) return make_float2(0, 0);
  const int j = 2 * block + i / 2, lane = threadIdx.x % 32;
  const float2 from = column_weights(weights.position, j), later = column_weights(weights.later, j);
  const float2 by = make_float2(approx_exp2(position - from.x) * later.x,
                                approx_exp2(position - from.y) * later.y);
  if (i == 1) return by;
  // Above the diagonal the exponential may overflow, so zero is selected and not multiplied in.
  const float2 own = Recurrence<Op>::kTrapezoid ? column_weights(weights.own, j) : later;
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

// Of a chunk's tokens and the one after them, which the trapezoid rule needs.
using ChunkCoefficients = Coefficients[kChunkRows + 1];

// Computes ChunkWeights in three stages: fetch(), discretize() and weigh(). The kernel does other
// work between them to hide their latency. `at` is the chunk's first token within the work.
template <class Op, class T>
class ChunkWeigher {
 public:
  __device__ __forceinline__ ChunkWeigher(const Op& op, const ChunkWork& work,
                                          ChunkCoefficients& steps)
      : op_(op), work_(work), steps_(steps), recurrence_(op, work.head) {}

  __device__ __forceinline__ void fetch(int at) {
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      for (T& gate : gates_[i]) gate = T{};
      if (chunk_thread() >= kThreads) continue;
      const int64_t token =
          work_.first + R::token_step(op_) * min(at + token_of(i), work_.rest - 1);
#pragma unroll
      for (int g = 0; g < R::kGates; ++g)
        gates_[i][g] = R::gate(op_, g).template row<T>(token)[work_.head];
    }
  }

  __device__ __forceinline__ void discretize(int at) const {
    if (chunk_thread() >= kThreads) return;
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      const Coefficients step =
          coefficients(recurrence_, [&](int g) { return to_float(gates_[i][g]); });
      steps_[token_of(i)] = at + token_of(i) < work_.rest ? step : Coefficients{};
    }
  }

  // By the first warp, with two rows in each lane. With kTrapezoid, a barrier must come first.
  __device__ __forceinline__ void weigh(ChunkWeights& weights) const {
    const int shift = rank_shift_of(op_);
    const Coefficients* first = steps_ + (2 * chunk_thread() >> shift);
    const Coefficients* second = steps_ + ((2 * chunk_thread() + 1) >> shift);
    weigh_rows<Op>(weights, shift, {first[0], second[0]}, {first[1], second[1]});
  }

 private:
  using R = Recurrence<Op>;
  // Without the trapezoid rule, a lane discretises the two tokens that it weighs, with no barrier.
  static constexpr int kThreads = R::kTrapezoid ? kChunkRows + 1 : 32;
  static constexpr int kTokens = R::kTrapezoid ? 1 : 2;  // for each of those threads

  static __device__ __forceinline__ int token_of(int i) { return kTokens * chunk_thread() + i; }

  const Op& op_;
  const ChunkWork& work_;
  ChunkCoefficients& steps_;
  R recurrence_;
  T gates_[kTokens][R::kGates];
};

// Loads chunks with cp.async. A thread owns the same 16-byte vectors of a tile as in ChunkEpilogue,
// so it may refill them without a barrier once it has written them out.
template <class Op, class T, int kSlabs>
class ChunkLoader {
 public:
  __device__ __forceinline__ ChunkLoader(const Op& op, const ChunkWork& work)
      : op_(op),
        work_(work),
        channel_(work.channel + 8 * vector()),
        column_(work.head * static_cast<int>(op.head_dim) + channel_) {}

  // These two start the copies of the chunk at token `at`.
  __device__ __forceinline__ void fetch_x(int at, ChunkTiles<kSlabs>& tiles) const {
    const int tokens = in_head() ? tokens_at(at) : 0;
    const char* x = address(op_.x, at, column_);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      cp_async(shared_address(tiles.x) + swizzle_offset(row(i), vector()), x + row_offset(op_.x, i),
               token(i) < tokens && rank(i) < Recurrence<Op>::rank(op_));
    }
    cp_async_commit();
  }

  template <bool kWithC>
  __device__ __forceinline__ void fetch_projections(int at, ChunkTiles<kSlabs>& tiles) const {
    const int tokens = tokens_at(at), d_state = op_.d_state;
    const int column = work_.group * d_state + 8 * vector();
    const char* B = address(op_.B, at, column);
    const char* C = address(op_.C, at, column);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int offset = swizzle_offset(row(i), vector());
      const int within = rank(i) * static_cast<int>(op_.groups) * d_state * sizeof(T);
      const bool exists = token(i) < tokens && rank(i) < Recurrence<Op>::rank(op_);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        const bool valid = exists && kTileSide * slab + 8 * vector() < d_state;
        cp_async(shared_address(tiles.B[slab]) + offset,
                 B + (row_offset(op_.B, i) + within) + kTileSide * sizeof(T) * slab, valid);
        if constexpr (kWithC) {
          cp_async(shared_address(tiles.C[slab]) + offset,
                   C + (row_offset(op_.C, i) + within) + kTileSide * sizeof(T) * slab, valid);
        }
      }
    }
    cp_async_commit();
  }

  // The loads run one chunk ahead, which hides the latency of L2. This hides that of DRAM.
  template <bool kWithZ>
  __device__ __forceinline__ void prefetch_inputs(int at) const {
    const int token = chunk_thread() % kChunkRows, column = column_ - 8 * vector();
    if (token >= tokens_at(at)) return;
    const auto prefetch = [&](const Rows& rows, int from) {
      prefetch_to_l2(rows.row<T>(work_.first + Recurrence<Op>::token_step(op_) * (at + token)) +
                     from);
    };
    if (chunk_thread() >= kChunkRows) {
      prefetch(op_.x, column);
    } else {
      if (kWithZ && op_.z.data) prefetch(op_.z, column);
      if (work_.head % 8 == 0) prefetch(op_.dt, work_.head);
    }
  }

 private:
  static __device__ __forceinline__ int vector() { return chunk_thread() % 8; }
  static __device__ __forceinline__ int row(int i) { return chunk_thread() / 8 * 4 + i; }
  __device__ __forceinline__ int token(int i) const { return row(i) >> rank_shift_of(op_); }
  __device__ __forceinline__ int rank(int i) const { return i & ((1 << rank_shift_of(op_)) - 1); }
  __device__ __forceinline__ bool in_head() const {
    return channel_ < static_cast<int>(op_.head_dim);
  }

  // The address of this thread's first row in the chunk at token `at`.
  __device__ __forceinline__ const char* address(const Rows& rows, int at, int column) const {
    const int64_t bytes = int64_t{at + token(0)} * row_bytes(rows);
    return reinterpret_cast<const char*>(rows.row<T>(work_.first) + column) + bytes;
  }

  // The bytes from there to its ith row.
  __device__ __forceinline__ int row_offset(const Rows& rows, int i) const {
    return (i >> rank_shift_of(op_)) * row_bytes(rows);
  }

  __device__ __forceinline__ int row_bytes(const Rows& rows) const {
    return static_cast<int>(rows.stride) * int{sizeof(T)} * Recurrence<Op>::token_step(op_);
  }

  __device__ __forceinline__ int tokens_at(int at) const {
    return min(work_.length - at, kChunkRows >> rank_shift_of(op_));
  }

  const Op& op_;
  const ChunkWork& work_;
  int channel_, column_;  // of this thread's vector: in its head, and in a token's row
};

}  // namespace ssmrt::cuda
