// The epilogue of a chunk: the norm, the gate and the sum over ranks, and the store of y.
//
// A thread owns one 16-byte vector of four consecutive rows, so it holds all ranks of its tokens.
#pragma once

#include "cuda/scan/chunked_sm80/chunk.cuh"

namespace ssmrt::cuda {

// For each rank and channel, the factors inside the gate (mimo_z) and after the norm.
struct OutputFactors {
  float gate[kMostChunkedRanks][kTileSide], output[kMostChunkedRanks][kTileSide];

  // By one warpgroup. A barrier must follow.
  template <class Op>
  __device__ __forceinline__ void load(const Op& op, int head) {
    const int p = chunk_thread() % kTileSide, channel = min(p, static_cast<int>(op.head_dim) - 1);
    const float weight = op.norm_weight ? op.norm_weight[head * op.head_dim + channel] : 1;
#pragma unroll 1
    for (int r = chunk_thread() / kTileSide; r < kMostChunkedRanks; r += 2) {
      const int rank = min(r, Recurrence<Op>::rank(op) - 1);
      gate[r][p] = mimo_factor(op, op.mimo_z, head, rank, channel);
      output[r][p] = mimo_factor(op, op.mimo_o, head, rank, channel) * weight;
    }
  }
};

template <class Op, class T>
class ChunkEpilogue {
 public:
  // This warp takes rows 16 `down` to 16 `down` + 15.
  __device__ __forceinline__ ChunkEpilogue(const Op& op, const ChunkWork& work, int rank_shift,
                                           int down)
      : op_(op), shift_(rank_shift), row_(16 * down + threadIdx.x % 32 / 8 * 4) {
    const int channel = work.channel + 8 * vector(), token = row_ >> shift_;
    const int64_t column = work.head * op.head_dim + channel;
    tokens_ = channel < op.head_dim ? work.length - token : 0;
    const int64_t first = work.first + R::token_step(op) * token;
    y_ = static_cast<T*>(op.y) + first * (op.heads * op.head_dim) + column;
    z_ = op.z.template row<T>(first) + column;
  }

  // `at` is the chunk's first token within the work.
  __device__ __forceinline__ void fetch_gate(int at) {
    for (Vec8& gate : gate_) gate = {};  // or the old values would keep their registers
    if (!op_.z.data) return;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = at + (i >> shift_);
      if (token < tokens_) gate_[i] = Vec8::load(z_ + offset(token, op_.z.stride));
    }
  }

  __device__ __forceinline__ void write(int at, const char* tile,
                                        const OutputFactors& factors) const {
    Vec8 rows[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) rows[i] = Vec8::load(tile + swizzle_offset(row_ + i, vector()));
    bool finished = !op_.z.data;
    if constexpr (R::kHeadNorm) finished &= !op_.norm_weight;
    if constexpr (R::kMimo) finished &= shift_ == 0 && !op_.mimo_o;
    if (!finished) finish(rows, factors);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = at + (i >> shift_);
      if (rank(i) == 0 && token < tokens_) {
        rows[i].store(y_ + offset(token, op_.heads * op_.head_dim));
      }
    }
  }

 private:
  using R = Recurrence<Op>;
  using Vec8 = Vector<T, 8>;
  using Values = float[4][8];

  static __device__ __forceinline__ int vector() { return threadIdx.x % 8; }
  __device__ __forceinline__ int rank(int i) const { return i & ((1 << shift_) - 1); }
  __device__ __forceinline__ int64_t offset(int token, int stride) const {
    return int64_t{token} * (R::token_step(op_) * stride);
  }

  // Leaves each token's output in its first row. Each option is applied to all four rows at once,
  // since branches between the rows would leave too little instruction-level parallelism.
  __device__ __forceinline__ void finish(Vec8 (&rows)[4], const OutputFactors& factors) const {
    Values o;
#pragma unroll
    for (int i = 0; i < 4; ++i) rows[i].upcast(o[i]);
    if constexpr (R::kHeadNorm) {
      if (op_.norm_weight) normalize(o);
      if (op_.norm_weight || op_.mimo_o) scale(o, factors.output);
    }
    if (op_.z.data) {
      Values z;
#pragma unroll
      for (int i = 0; i < 4; ++i) gate_[i].upcast(z[i]);
      if constexpr (R::kMimo) {
        if (op_.mimo_z) scale(z, factors.gate);
      }
#pragma unroll
      for (int n = 0; n < 32; ++n) o[n / 8][n % 8] *= silu(z[n / 8][n % 8]);
    }
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      if (shift_ > 0) o[0][e] += o[1][e];
      if (shift_ > 0 && R::rank(op_) != 3) o[2][e] += o[3][e];
      if (shift_ > 1) o[0][e] += o[2][e];
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) rows[i] = Vec8::downcast(o[i]);
  }

  __device__ __forceinline__ void normalize(Values& o) const {
#pragma unroll
    for (auto& row : o) {
      float squares = 0;
#pragma unroll
      for (float u : row) squares += u * u;
      const float mean = warp_sum(squares, 8) * approx_reciprocal(static_cast<int>(op_.head_dim));
      const float inverse = rsqrtf(mean + op_.eps);
#pragma unroll
      for (float& u : row) u *= inverse;
    }
  }

  __device__ __forceinline__ void scale(Values& values, const float (*factors)[kTileSide]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float by[8];
      load_floats(factors[rank(i)] + 8 * vector(), by);
#pragma unroll
      for (int e = 0; e < 8; ++e) values[i][e] *= by[e];
    }
  }

  const Op& op_;
  int shift_, row_;
  int tokens_;  // from this thread's first token to the end of the work
  T* y_;        // this thread's vector of its first token
  const T* z_;
  Vec8 gate_[4];
};

}  // namespace ssmrt::cuda
