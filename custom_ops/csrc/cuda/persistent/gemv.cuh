// The GEMV instruction. A tile is four rows by up to 2 KB of K, and one warp multiplies it by x.
// One thread for each output then adds up its tiles' sums, and applies the epilogue.
#pragma once

#include "cuda/persistent/tile_ring.cuh"
#include "cuda/persistent/vector_steps.cuh"

namespace ssmrt::cuda::persistent {

// This block's part of a Gemv. The last block repeats the last row, to fill its tiles.
struct GemvPart {
  struct Tile {
    int choice, half, quad, column, columns;
  };

  __device__ __forceinline__ explicit GemvPart(const Gemv& gemv)
      : op(gemv),
        first(op.first + blockIdx.x * kTileRows * op.quads.value),
        tiles(first < op.end ? op.choices * op.halves * op.quads.value * op.pieces.value : 0) {}

  __device__ __forceinline__ Tile tile(int number) const {
    const int column = op.pieces.divmod(number) * op.piece_size, quad = op.quads.divmod(number);
    return {number >> (op.halves - 1), number & (op.halves - 1), quad, column,
            min(op.piece_size, op.k - column)};
  }

  // The sum of the tiles of one row, which counts from the block's first.
  __device__ __forceinline__ float sum(int choice, int half, int row) const {
    const int quad = (choice * op.halves + half) * op.quads.value + row / kTileRows;
    const float* partials =
        in_shared(op.partials) + quad * op.pieces.value * kTileRows + row % kTileRows;
    float total = partials[0];
#pragma unroll 2
    for (int piece = 1; piece < op.pieces.value; ++piece) total += partials[piece * kTileRows];
    return total;
  }

  const Gemv& op;
  int first, tiles;
};

__device__ __forceinline__ void produce_gemv(const Gemv op, TileProducer& ring) {
  const GemvPart part(op);
  if (op.routes && part.tiles) wait_for_routes(op.routed_by);
  const int size = size_of(op.weight_type);
  ring.produce<true>(part.tiles, [&](int number) {
    const GemvPart::Tile tile = part.tile(number);
    const int first = part.first + kTileRows * tile.quad;
    const int64_t row = min(first + static_cast<int>(threadIdx.x % 32), op.end - 1);
    const char* from = (tile.half ? op.weights[1] : op.weights[0]) + (row * op.k + tile.column) * size;
    if (op.routes) {
      from += reinterpret_cast<const int*>(in_shared(op.routes))[tile.choice] * op.expert_bytes;
    }
    const bool is_one_run = tile.columns == op.k && first + kTileRows <= op.end;
    return TileCopy{from, is_one_run ? 1 : kTileRows,
                    tile.columns * size * (is_one_run ? kTileRows : 1)};
  });
}

// Lanes 8 r to 8 r + 7 get the product of row r with x.
template <class W>
__device__ __forceinline__ float multiply_tile(const W* weights, const float* x, int columns) {
  float sums[kTileRows] = {};
#pragma unroll 2
  for (int at = 4 * (threadIdx.x % 32); at < columns; at += 128) {
    float inputs[4], row[4];
    load_floats(x + at, inputs);
#pragma unroll
    for (int r = 0; r < kTileRows; ++r) {
      load_floats(weights + r * columns + at, row);
#pragma unroll
      for (int e = 0; e < 4; ++e) sums[r] = fmaf(row[e], inputs[e], sums[r]);
    }
  }
  warp_reduce_scatter<1>(sums);
  return warp_sum(sums[0], 32 / kTileRows);
}

// One channel of the convolution. load() only starts its loads, which finish() then needs.
class ConvolvedFeature {
 public:
  __device__ __forceinline__ void load(const Convolution& op, const Sequence& sequence,
                                       int feature) {
    const int channel = feature - op.first, absent = kMostTaps - op.taps;
    if (channel < 0 || channel >= op.channels) return;
    state_ = op.pool + (sequence.slot * (op.taps - 1) - absent) * op.channels + channel;
    bias_ = op.bias ? op.bias[channel] : 0;
#pragma unroll
    for (int i = 0; i < kMostTaps; ++i) {
      weights_[i] = i >= absent ? op.weight[channel * op.taps + i - absent] : 0;
      seen_[i] = i >= absent && i < kMostTaps - 1 && sequence.resumes ? state_[i * op.channels] : 0;
    }
  }

  __device__ __forceinline__ float finish(const Convolution& op, float x) {
    if (!state_) return x;
    seen_[kMostTaps - 1] = x;
    float y = bias_;
#pragma unroll
    for (int i = 0; i < kMostTaps; ++i) {
      y = fmaf(weights_[i], seen_[i], y);
      if (i > kMostTaps - op.taps) state_[(i - 1) * op.channels] = seen_[i];
    }
    return op.silu ? silu(y) : y;
  }

 private:
  float* state_ = nullptr;  // as if the taps were padded in front to kMostTaps
  float bias_, weights_[kMostTaps], seen_[kMostTaps];
};

__device__ __forceinline__ void run_gemv(const Gemv& op, const Sequence& sequence,
                                         const Mailbox& mailbox, TileConsumer& ring) {
  const GemvPart part(op);
  int choice = threadIdx.x / kTileRows;
  const int row = kTileRows * op.quads.divmod(choice) + threadIdx.x % kTileRows;
  const int feature = part.first + row;
  const bool finishes = feature < op.end && choice < (op.sums_choices ? 1 : op.choices);
  ConvolvedFeature convolved;
  float biases[2] = {};
  if (finishes) {
    convolved.load(op.convolution, sequence, feature);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (op.biases[half]) biases[half] = read(op.bias_type, {op.biases[half]}, 0, feature);
    }
  }

  ring.consume(part.tiles, [&](int number, const char* weights) {
    const GemvPart::Tile tile = part.tile(number);
    const float* x = in_shared(op.x) + (op.sums_choices ? tile.choice * op.k : 0) + tile.column;
    float sum;
    with_type(op.weight_type, [&](auto type) {
      sum = multiply_tile(reinterpret_cast<const decltype(type)*>(weights), x, tile.columns);
    });
    if (op.sums_choices) sum *= in_shared(op.routes)[op.choices + tile.choice];
    if (threadIdx.x % 8 == 0) in_shared(op.partials)[kTileRows * number + threadIdx.x % 32 / 8] = sum;
  });
  sync_consumers();
  if (!finishes) return;

  float y = biases[0] + part.sum(choice, 0, row);
#pragma unroll 1
  for (int more = 1; op.sums_choices && more < op.choices; ++more) y += part.sum(more, 0, row);
  if (!op.epilogue.is_identity()) {
    y = evaluate(op.epilogue, y, op.halves > 1 ? biases[1] + part.sum(choice, 1, row) : 0);
  }
  y = convolved.finish(op.convolution, y);
  if (op.y) mailbox.post(op.y, choice * op.n + feature, y);
  if (op.output) write(op.output_type, op.output, feature, y);
}

}  // namespace ssmrt::cuda::persistent
