// 32 tokens in shared memory, for a team of consumer warps that has 8 channels for each.
#pragma once

#include "cuda/scan/selective/job.cuh"

namespace ssmrt::cuda::selective {

inline constexpr int kTile = 8;  // channels, tokens, and ranks of dt in one product
inline constexpr int kTurn = 2 * kTile, kStageTokens = 2 * kTurn;
inline constexpr int kMostTiledState = 16, kMostTiledRank = 64;

// B, C or dt: `size` elements for each group, which start `pitch` apart and are aligned.
struct NarrowRows {
  Rows rows;
  int size, pitch;
};

struct Projections {
  NarrowRows B, C, dt;
};

template <class T, int kWarps>
struct Stage {
  static constexpr int kChannels = kTile * kWarps, kVector = 16 / sizeof(T);
  // The columns. A pitch of an odd number of vectors avoids bank conflicts.
  static constexpr int kX = 0, kZ = kChannels, kEarlier = 2 * kChannels, kB = 3 * kChannels;
  static constexpr int kC = kB + kMostTiledState, kDt = kC + kMostTiledState;
  static constexpr int kPitch = kDt + kMostTiledRank + kVector;

  alignas(16) T rows[kStageTokens][kPitch];
  // For each warp, by channel: the time steps, which the scan's outputs then replace.
  struct {
    alignas(16) float of[kTile][kStageTokens + 4];
    float padding[8];
  } lines[kWarps];

  // Takes 8 columns from each of `columns`, for two tiles of tokens. Lane (g, c) gets columns 2c
  // and 2c + 1 of token g, or if kTransposed, tokens 2c and 2c + 1 of column g.
  template <bool kTransposed>
  __device__ __forceinline__ void load(int token, const int (&columns)[2],
                                       Vector<T, 2> (&pairs)[2][2]) const {
    const int lane = threadIdx.x, g = lane / 4, c = lane % 4;
    if constexpr (sizeof(T) == 4) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int first = token + i / 2 % 2 * kTile, column = columns[i / 4], j = 2 * c + i % 2;
        pairs[i / 4][i / 2 % 2].words[i % 2] = __float_as_uint(
            kTransposed ? rows[first + j][column + g] : rows[first + g][column + j]);
      }
    } else {
      uint32_t words[4];
      const T* row = &rows[token + lane % 16][columns[0] + lane / 16 * (columns[1] - columns[0])];
      kTransposed ? ldmatrix_trans(words, shared_address(row))
                  : ldmatrix(words, shared_address(row));
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i / 2][i % 2] = {{words[i]}};
    }
  }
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
    if (size == pitch && rows_aligned(16, op.type, rows)) return given;
    const int64_t stride = op.groups * pitch, elements = op.sequences.tokens * stride;
    const NarrowRows copy = {{context.scratch<T>(elements), stride}, pitch, pitch};
    launch_pdl(align_rows<T>, ceil_div(elements, 256), 256, 0, context, given, copy,
               op.sequences.tokens);
    return copy;
  };
  return {align(op.B, op.d_state), align(op.C, op.d_state),
          align(op.dt, op.dt_rank ? op.dt_rank : op.width)};
}

}  // namespace ssmrt::cuda::selective
