// The chunked form of the gated delta rule, and what its two kernels pass between them.
//
// Take 64 tokens of one head, with q, k and v as the rows of Q, K and V, and the (value_dim,
// key_dim) state S before them. Each token's corrected value depends on the earlier ones, through
// a triangular system that does not involve S. With its solution T, the chunk is five GEMMs:
//
//     U = T (V - diag(recall) K S^T)
//     Y = diag(read) Q S^T + M U
//     S = decay S + (diag(to_end) U)^T K
//
// `delta_solve` computes T, M and the scales for all chunks at once, and `delta_scan` then carries
// S through them. The norms of q and k go into those factors, so Q and K are used as they are
// stored.
#pragma once

#include "cuda/arch/mma_tile.cuh"
#include "ops/gated_delta_rule.h"

namespace ssmrt::cuda::delta {

inline constexpr int kChunk = kTileSide;
inline constexpr int kPanels = 2;  // tiles across key_dim, which is padded with zeros

struct alignas(16) Scales {
  float recall[kChunk], read[kChunk], to_end[kChunk], decay;
};

// The ten 16 x 16 blocks of a lower triangular matrix. A block is an mma fragment, as four 8 x 8
// matrices with a word for each lane, so a warp writes and reads whole cache lines.
struct Triangle {
  uint32_t blocks[10][4][32];

  static __device__ __forceinline__ int index(int down, int across) {
    return down * (down + 1) / 2 + across;
  }
};

struct alignas(128) SolvedChunk {
  Triangle T[2], M;  // T, and what rounding it left over
  Scales scales;
};

struct ChunkedPlan {
  static constexpr int kMostSplits = 3;  // a fourth gains nothing

  SolvedChunk* solved;  // for each head of each chunk
  // With beta near 2 and a repeated key, T's entries alternate and nearly cancel. Rounding them
  // once would cost a third of the result, so T has 2 parts unless beta is known to be at most 1.
  int parts;
  int slices, stages;
  // Several blocks may share a sequence. Each carries the state alone up to its share, which costs
  // less than computing the outputs too, so the later shares are the shorter ones.
  int splits;
  float bounds[kMostSplits];  // where each share starts, as a fraction of the sequence
  float* initial_states;      // if not null, a copy that the last block cannot overwrite
};

// Chunks are numbered through all sequences. This leaves at most one number unused for each.
SSMRT_INLINE int64_t first_chunk(const Sequences& sequences, int64_t b) {
  return sequences.begin(b) / kChunk + b;
}

// Starts copying 64 columns of a chunk's `tokens` rows to a tile, by 128 threads. Rows and columns
// that do not exist become zeros.
__device__ __forceinline__ void load_tile(char* tile, const Rows& rows, int64_t first_token,
                                          int tokens, int64_t first_column, int columns) {
  const int row = threadIdx.x % 128 / 8, vector = threadIdx.x % 8;
  const uint32_t to = shared_address(tile) + swizzle_offset(row, vector);
  const uint16_t* from = rows.row<uint16_t>(first_token + row) + first_column + 8 * vector;
#pragma unroll
  for (int i = 0; i < kChunk; i += 16, from += 16 * rows.stride) {
    cp_async(to + i * 128, from, row + i < tokens && 8 * vector < columns);
  }
}

// The same for all the queries or keys of value head `head`.
__device__ __forceinline__ void load_panels(char (&tiles)[kPanels][kTileBytes],
                                            const GatedDeltaRule& op, const Rows& rows,
                                            int64_t first_token, int tokens, int head) {
  const int key_dim = op.key_dim;
  const int key_head = head / (static_cast<int>(op.heads) / static_cast<int>(op.key_heads));
#pragma unroll
  for (int p = 0; p < kPanels; ++p) {
    load_tile(tiles[p], rows, first_token, tokens, key_head * key_dim + p * kTileSide,
              key_dim - p * kTileSide);
  }
}

// This lane's 16 of a chunk's values, one for each column that it holds of an Accumulator.
struct Columns {
  float2 at[8];

  __device__ __forceinline__ explicit Columns(const float (&values)[kChunk]) {
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      at[j] = reinterpret_cast<const float2*>(values)[4 * j + threadIdx.x % 4];
    }
  }

  __device__ __forceinline__ float operator()(int j, int i) const {
    return i % 2 ? at[j].y : at[j].x;
  }
};

// Calls visit(j, i) for each element of an Accumulator.
template <class Visit>
__device__ __forceinline__ void each_element(Visit visit) {
#pragma unroll
  for (int j = 0; j < 8; ++j) {
#pragma unroll
    for (int i = 0; i < 4; ++i) visit(j, i);
  }
}

template <class T>
__device__ __forceinline__ Accumulator to_accumulator(const FragmentA& fragment) {
  Accumulator sums;
  each_element([&](int j, int i) {
    const float2 pair = unpack<T>(fragment.at[j / 2][2 * (j % 2) + i / 2]);
    sums.at[j][i] = i % 2 ? pair.y : pair.x;
  });
  return sums;
}

}  // namespace ssmrt::cuda::delta
