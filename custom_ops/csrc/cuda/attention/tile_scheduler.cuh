// How attention is divided among blocks.
//
// The queries of one sequence that share a KV head form a matrix, with a row for each token and
// query head. So grouped-query attention reads its keys once, even when decoding. A block takes a
// tile of those rows and, if the tiles cannot fill the GPU, one split of their keys (split-KV). The
// host never reads the offsets: it launches enough blocks, and each finds its own work.
#pragma once

#include "cuda/arch/pdl.cuh"
#include "cuda/attention/problem.cuh"

namespace ssmrt::cuda::attention {

struct KeyRange {
  int begin, end;
};

struct QueryTile {
  int64_t sequence;
  int64_t first_token;  // of the sequence, among all queries
  int64_t first_key;    // and among all keys, unless paged
  int kv_head;
  int first_row, rows;
  int key_count;       // of the sequence
  int first_position;  // of its first query
  KeyRange keys;       // this block's share of those that some row sees
  int splits;          // blocks that have a share

  struct Query {
    int token, head;  // the token counts from the start of the sequence
  };

  // Rows past the last stand for the last, so that whole warps can run; they are never stored.
  __device__ __forceinline__ Query query(const Problem& problem, int row) const {
    int token = first_row + min(row, rows - 1);
    const int member = problem.group.divmod(token);
    return {token, kv_head * problem.group.value() + member};
  }

  __device__ __forceinline__ KeyRange seen_by(const Problem& problem, int row) const {
    const int position = first_position + query(problem, row).token;
    return {problem.window && position >= problem.window ? position - problem.window + 1 : 0,
            problem.causal ? min(position + 1, key_count) : key_count};
  }

  // Offsets in elements: of a row in q and in y, and of a key in k or v, whose heads have `size`.
  __device__ __forceinline__ int64_t q_offset(const Problem& problem, int row) const {
    const Query at = query(problem, row);
    return (first_token + at.token) * problem.q.stride + int64_t{at.head} * problem.head_dim;
  }

  __device__ __forceinline__ int64_t y_offset(const Problem& problem, int row) const {
    const Query at = query(problem, row);
    return ((first_token + at.token) * problem.heads + at.head) * problem.value_dim;
  }

  __device__ __forceinline__ int64_t key_offset(const Problem& problem, const Rows& source,
                                                int size, int key) const {
    return problem.block_table ? problem.cache_row(sequence, kv_head, key) * size
                               : (first_key + key) * source.stride + int64_t{kv_head} * size;
  }
};

// One launch, over the sequences whose number of rows is in [fewest_rows, most_rows].
//
// blockIdx.x numbers the tiles of every unit, and blockIdx.y the splits. A unit is a key/value head
// of one sequence or, if the sequences are `ragged`, of all of them. Units go in bands whose keys
// fit the L2 cache, and within a band the last tiles, which see the most keys, start first.
struct TileScheduler {
  int fewest_rows, most_rows;
  int tile_shift;  // a tile has 2^tile_shift rows
  bool ragged;
  int units, tiles, band;
  int splits, split_keys;

  // What each split leaves for split_kv_merge: a row's output, and its largest score and sum of
  // weights.
  int partial_rows;  // kept for each block
  float* partial_outputs;
  float2* partial_stats;

  __device__ __forceinline__ int64_t partial(int row, int split) const {
    return (int64_t{blockIdx.x} * partial_rows + row) * splits + split;
  }

  // Finds this block's tile while the previous kernel ends. False if it has nothing to do.
  __device__ __forceinline__ bool start(const Problem& problem, int split, QueryTile& tile) const {
    pdl_launch_dependents();
    const bool has_work = find(problem, split, tile);
    pdl_wait();
    return has_work;
  }

  __device__ __forceinline__ bool find(const Problem& problem, int split, QueryTile& tile) const {
    const Sequences& queries = problem.queries;
    const int block = blockIdx.x;
    const int first_unit = block / (band * tiles) * band, in_band = block - first_unit * tiles;
    const int band_units = min(band, units - first_unit), unit = first_unit + in_band % band_units;
    int number = tiles - 1 - in_band / band_units;
    tile.sequence = unit / problem.kv_heads;
    tile.kv_head = unit % problem.kv_heads;
    if (ragged) {
      // This numbering leaves at most one number unused for each sequence.
      const auto first_tile = [&](int64_t b) {
        return (queries.begin(b) * problem.group.value() >> tile_shift) + b;
      };
      tile.sequence = last_starting_by(queries, number, first_tile);
      number -= first_tile(tile.sequence);
    }

    const int length = queries.length(tile.sequence), rows = length * problem.group.value();
    tile.first_row = number << tile_shift;
    tile.rows = min(rows - tile.first_row, 1 << tile_shift);
    if (tile.rows <= 0 || rows < fewest_rows || rows > most_rows) return false;

    tile.first_token = queries.begin(tile.sequence);
    tile.first_key = queries.offsets ? tile.first_token : tile.sequence * problem.max_keys;
    tile.key_count = queries.offsets ? length : problem.max_keys;
    if (problem.block_table) tile.key_count += queries.past_lengths[tile.sequence];
    tile.first_position = problem.align_end ? tile.key_count - length : 0;

    const int begin = tile.seen_by(problem, 0).begin;
    const int count = max(tile.seen_by(problem, tile.rows - 1).end - begin, 0);
    tile.splits = count <= split_keys ? 1 : (count - 1) / split_keys + 1;
    tile.keys = {begin + split * split_keys, begin + min(count, (split + 1) * split_keys)};
    return split < tile.splits;
  }
};

}  // namespace ssmrt::cuda::attention
