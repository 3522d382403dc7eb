// A turn of tokens in shared memory, for a team of warps that has 8 channels for each.
//
// A thread copies the same 8 channels of the same token in every turn, in and out. Tensor cores
// want other lanes to hold them, and ldmatrix makes that change.
#pragma once

#include "cuda/scan/selective/job.cuh"

namespace ssmrt::cuda::selective {

inline constexpr int kTile = 8;  // channels, tokens, and ranks of dt in one product
inline constexpr int kMostTiledState = 16, kMostTiledRank = 64;

// B, C or a low-rank dt: `size` elements for each group, which start `pitch` apart and are aligned.
struct NarrowRows {
  Rows rows;
  int size, pitch;
};

struct Projections {
  NarrowRows B, C, dt;
};

template <class T, int kWarps, int kTokens>
struct Stage {
  static constexpr int kChannels = kTile * kWarps, kVector = 16 / sizeof(T);
  // The columns. y replaces x. A pitch of an odd number of vectors avoids bank conflicts.
  static constexpr int kX = 0, kZ = kChannels, kEarlier = 2 * kChannels, kB = 3 * kChannels;
  static constexpr int kC = kB + kMostTiledState, kDt = kC + kMostTiledState;
  static constexpr int kPitch = kDt + kMostTiledRank + kVector;

  alignas(16) T rows[kTokens][kPitch];

  // Takes 8 columns from each of `columns`, for two tiles of tokens. Lane (g, c) gets columns 2c and
  // 2c + 1 of token g, or if kTransposed, tokens 2c and 2c + 1 of column g.
  template <bool kTransposed>
  __device__ __forceinline__ void load(int token, const int (&columns)[2],
                                       float (&pairs)[2][2][2]) const {
    const int lane = threadIdx.x, g = lane / 4, c = lane % 4;
    if constexpr (sizeof(T) == 4) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int first = token + i / 2 % 2 * kTile, column = columns[i / 4], j = 2 * c + i % 2;
        pairs[i / 4][i / 2 % 2][i % 2] =
            kTransposed ? rows[first + j][column + g] : rows[first + g][column + j];
      }
    } else {
      uint32_t words[4];
      const uint32_t row = shared_address(&rows[token + lane % 16][lane < 16 ? columns[0] : columns[1]]);
      kTransposed ? ldmatrix_trans(words, row) : ldmatrix(words, row);
#pragma unroll
      for (int i = 0; i < 4; ++i) Vector<T, 2>{{words[i]}}.upcast(pairs[i / 2][i % 2]);
    }
  }
};

template <class T, int kWarps, int kTokens>
class StageCopier {
 public:
  using Turn = Stage<T, kWarps, kTokens>;

  __device__ __forceinline__ StageCopier(const DirectionalScan& op, const Projections& projections,
                                         const Job& job)
      : op_(op),
        projections_(projections),
        job_(job),
        channel_(job.slice * Turn::kChannels + column()),
        channels_(op.width - channel_) {}

  // Starts the copies of the turn at position `at`. What does not exist becomes zeros.
  template <bool kOutputs>
  __device__ __forceinline__ void fetch(int at, Turn& stage) const {
    if (place() < kTokens && at < job_.end) {
      const int token = job_.token(at + place()), group = job_.group;
      T* row = stage.rows[place()] + column();
      const auto channels = [&](const Rows& rows, int first, int to) {
        copy(row + to, Column<T>(rows, first + channel_)[token], channels_);
      };
      const auto narrow = [&](const NarrowRows& from, int to, int offset) {
        const int first = column() + offset;
        copy(row + to + offset, Column<T>(from.rows, group * from.pitch + first)[token],
             from.size - first);
      };
      channels(op_.x, op_.x_column(group), Turn::kX);
      if (!op_.dt_rank) channels(op_.dt, group * op_.width, Turn::kDt);
#pragma unroll 1
      for (int offset = 0; offset < (projections_.dt.size + 15) / 16 * 16; offset += Turn::kChannels) {
        narrow(projections_.dt, Turn::kDt, offset);
      }
      if (column() < kMostTiledState) narrow(projections_.B, Turn::kB, 0);
      if constexpr (kOutputs) {
        if (column() < kMostTiledState) narrow(projections_.C, Turn::kC, 0);
        if (op_.z.data) channels(op_.z, op_.y_column(group), Turn::kZ);
        if (job_.adds_to_y()) channels({op_.y, op_.y_stride()}, 0, Turn::kEarlier);
      }
    }
    cp_async_commit();
  }

  __device__ __forceinline__ void write(int at, const Turn& stage) const {
    if (place() >= kTokens || at + place() >= job_.end) return;
    T* y = Column<T>(op_.y, op_.y_stride(),
                     op_.y_column(job_.group) + channel_)[job_.token(at + place())];
#pragma unroll
    for (int i = 0; i < kTile; i += Turn::kVector) {
      if (i >= channels_) continue;
      Vector<T, Turn::kVector>::load(&stage.rows[place()][Turn::kX + column() + i]).store(y + i);
    }
  }

 private:
  // A short turn leaves some warps without copies. Teams take turns, to load the schedulers evenly.
  static __device__ __forceinline__ int thread() {
    return 32 * (kTokens < 32 ? (threadIdx.y + threadIdx.z / 2) % kWarps : threadIdx.y) + threadIdx.x;
  }
  static __device__ __forceinline__ int place() { return thread() / kWarps; }
  static __device__ __forceinline__ int column() { return thread() % kWarps * kTile; }

  // 8 elements, of which `count` exist. That is a whole number of vectors.
  static __device__ __forceinline__ void copy(T* to, const T* from, int count) {
#pragma unroll
    for (int i = 0; i < kTile; i += Turn::kVector) cp_async(shared_address(to + i), from + i, i < count);
  }

  const DirectionalScan& op_;
  const Projections& projections_;
  const Job& job_;
  const int channel_, channels_;  // this thread's first in its group, and how many follow from it
};

// Copies narrow rows to `aligned`, with zeros after each group's. A thread takes one element.
template <class T>
__global__ void __launch_bounds__(256)
    align_rows(NarrowRows given, NarrowRows aligned, int64_t tokens) {
  pdl_launch_dependents();
  const int64_t at = blockIdx.x * int64_t{blockDim.x} + threadIdx.x;
  const int64_t token = at / aligned.rows.stride;
  const int column = at - token * aligned.rows.stride, n = column % aligned.pitch;
  pdl_wait();
  if (token >= tokens) return;
  const_cast<T*>(aligned.rows.row<T>(0))[at] =
      n < given.size ? given.rows.row<T>(token)[column / aligned.pitch * given.pitch + n] : T{};
}

// Those of a call, in scratch memory if they do not lie in whole vectors.
template <class T>
Projections aligned_projections(const DirectionalScan& op, const Context& context) {
  const auto align = [&](const Rows& rows, int size) -> NarrowRows {
    const int pitch = round_up(size, 16 / sizeof(T));
    const NarrowRows given = {rows, size, size};
    if (size == 0 || (size == pitch && rows_aligned(16, op.type, rows))) return given;
    const int64_t stride = op.groups * pitch, elements = op.sequences.tokens * stride;
    const NarrowRows copy = {{context.scratch<T>(elements), stride}, pitch, pitch};
    launch_pdl(align_rows<T>, ceil_div(elements, 256), 256, 0, context, given, copy,
               op.sequences.tokens);
    return copy;
  };
  return {align(op.B, op.d_state), align(op.C, op.d_state), align(op.dt, op.dt_rank)};
}

}  // namespace ssmrt::cuda::selective
