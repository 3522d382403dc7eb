// The GEMV instruction. A tile is four rows by up to 2 KB of K, and one warp multiplies it by x.
// One thread for each output then adds up its tiles' sums, and applies the epilogue.
#pragma once

#include "cuda/persistent/tile_ring.cuh"
#include "cuda/persistent/vector_steps.cuh"

namespace ssmrt::cuda::persistent {

// A block's first feature. The last block repeats the last row, to fill its tiles.
__device__ __forceinline__ int first_feature(const Gemv& op) {
  return op.first + blockIdx.x * kTileRows * op.quads.value;
}

__device__ __forceinline__ int tile_count(const Gemv& op) {
  return first_feature(op) < op.end ? op.tiles : 0;
}

struct GemvTile {
  __device__ __forceinline__ GemvTile(const Gemv& op, int number) {
    column = op.pieces.divmod(number) * op.piece_size;
    columns = min(op.piece_size, op.k - column);
    quad = op.quads.divmod(number);
    choice = number >> (op.halves - 1);
    half = number & (op.halves - 1);
  }

  int choice, half, quad, column, columns;
};

__device__ __forceinline__ void produce_gemv(const Gemv op, TileProducer& ring) {
  const int tiles = tile_count(op), size = size_of(op.weight_type);
  const int64_t expert_bytes = int64_t{op.n} * op.k * size * op.halves;
  if (op.routes && tiles) wait_for_routes(op.routed_by);
  ring.produce<true>(tiles, [&](int number) {
    const GemvTile tile(op, number);
    const int first = first_feature(op) + kTileRows * tile.quad;
    const int64_t row = min(first + static_cast<int>(threadIdx.x % 32), op.end - 1);
    const char* from =
        (tile.half ? op.weights[1] : op.weights[0]) + (row * op.k + tile.column) * size;
    if (op.routes) {
      from += reinterpret_cast<const int*>(in_shared(op.routes))[tile.choice] * expert_bytes;
    }
    const bool is_one_run = tile.columns == op.k && first + kTileRows <= op.end;
    return TileCopy{from, is_one_run ? 1 : kTileRows,
                    tile.columns * size * (is_one_run ? kTileRows : 1)};
  });
}

// Adds kFours times 128 columns, with all the loads ahead of the arithmetic.
template <int kFours, class W>
__device__ __forceinline__ void add_columns(float (&sums)[kTileRows], const W* weights,
                                            const float* x, int columns) {
  float inputs[kFours][4], row[4];
  Vector<W, 4> stored[kFours][kTileRows];
#pragma unroll
  for (int i = 0; i < kFours; ++i) {
    load_floats(x + 128 * i, inputs[i]);
#pragma unroll
    for (int r = 0; r < kTileRows; ++r) {
      stored[i][r] = Vector<W, 4>::load(weights + r * columns + 128 * i);
    }
  }
#pragma unroll
  for (int i = 0; i < kFours * kTileRows; ++i) {
    stored[i / kTileRows][i % kTileRows].upcast(row);
    float& sum = sums[i % kTileRows];
#pragma unroll
    for (int e = 0; e < 4; ++e) sum = fmaf(row[e], inputs[i / kTileRows][e], sum);
  }
}

// Lanes 8 r to 8 r + 7 get the product of row r with x.
template <class W>
__device__ __forceinline__ float multiply_tile(const W* weights, const float* x, int columns,
                                               int lane) {
  float sums[kTileRows] = {};
  weights += 4 * lane;
  x += 4 * lane;
  int at = 0;
#pragma unroll 1
  for (; at + 256 <= columns; at += 256) add_columns<2>(sums, weights + at, x + at, columns);
#pragma unroll 1
  for (; at < columns; at += 128) {
    if (at + 4 * lane < columns) add_columns<1>(sums, weights + at, x + at, columns);
  }
  warp_reduce_scatter<1>(sums);
  return warp_sum(sums[0], 32 / kTileRows);
}

// One channel of the convolution. Its taps are padded in front with zeros.
class ConvolvedFeature {
 public:
  __device__ __forceinline__ void load(const Convolution& op, int feature) {
    const int channel = feature - op.first, absent = kMostTaps - op.taps;
    if (channel < 0 || channel >= op.channels) return;
    const Sequence sequence = control().sequence;
    state_ = op.pool + (int64_t{sequence.slot} * (op.taps - 1) - absent) * op.channels + channel;
    bias_ = op.bias ? op.bias[channel] : 0;
    const float* weights = op.weight + channel * op.taps - absent;
#pragma unroll
    for (int i = 0; i < kMostTaps; ++i) {
      weights_[i] = i >= absent ? weights[i] : 0;
      seen_[i] =
          i >= absent && i < kMostTaps - 1 && sequence.resumes() ? state_[i * op.channels] : 0;
    }
  }

  __device__ __forceinline__ float convolve(const Convolution& op, float x) {
    if (!state_) return x;
    seen_[kMostTaps - 1] = x;
    float y = bias_;
#pragma unroll
    for (int i = 0; i < kMostTaps; ++i) y = fmaf(weights_[i], seen_[i], y);
    return op.silu ? silu(y) : y;
  }

  __device__ __forceinline__ void store(const Convolution& op) const {
    if (!state_) return;
#pragma unroll
    for (int i = 1; i < kMostTaps; ++i) {
      if (i > kMostTaps - op.taps) state_[(i - 1) * op.channels] = seen_[i];
    }
  }

 private:
  float* state_ = nullptr;
  float bias_ = 0, weights_[kMostTaps] = {}, seen_[kMostTaps] = {};
};

// prepare() does all that needs no x, so that it can run while x is still on its way.
class GemvRun {
 public:
  __device__ __forceinline__ void prepare(const Gemv& op, int warp, const TileConsumer& ring) {
    lane_ = threadIdx.x % 32;
    tiles_ = tile_count(op);
    if (ring.tile < tiles_) locate(op, ring.tile);

    // The last warps finish, since the first are the likeliest to be busy with x.
    finishes_ = kConsumerWarps - 1 - warp < op.finishers;
    if (!finishes_) return;
    const int thread = 32 * (kConsumerWarps - 1 - warp) + lane_;
    int choice = thread / kTileRows;
    const int quad = op.quads.divmod(choice);
    feature_ = first_feature(op) + kTileRows * quad + thread % kTileRows;
    if (feature_ >= op.end || choice >= (op.sums_choices ? 1 : op.choices)) return;
    const int first_tile = (choice * op.halves * op.quads.value + quad) * op.pieces.value;
    partials_ = op.partials.offset + kTileRows * first_tile + thread % kTileRows;
    posted_ = op.y ? op.y.offset + choice * op.n + feature_ : -1;
    convolved_.load(op.convolution, feature_);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (op.biases[half]) biases_[half] = read(op.bias_type, {op.biases[half]}, 0, feature_);
    }
  }

  __device__ __forceinline__ void multiply(const Gemv& op, TileConsumer& ring) {
    const DType weight_type = op.weight_type;
    float* const partials = in_shared(op.partials) + lane_ / 8;
    ring.consume(tiles_, [&](const char* weights) {
      const float factor = op.sums_choices ? in_shared(op.routes)[op.choices + choice_] : 1;
      float sum;
      with_type(weight_type, [&](auto type) {
        sum = multiply_tile(reinterpret_cast<const decltype(type)*>(weights),
                            in_shared({Space::kShared, x_}), columns_, lane_);
      });
      if (lane_ % 8 == 0) partials[kTileRows * ring.tile] = sum * factor;
      if (ring.tile + kConsumerWarps < tiles_) locate(op, ring.tile + kConsumerWarps);
    });
  }

  __device__ __forceinline__ void finish(const Gemv& op) {
    if (!finishes_) return sync_consumers();
    const Mailbox mailbox;
    const Epilogue epilogue = op.epilogue;
    const int pieces = op.pieces.value, matrix = kTileRows * pieces * op.quads.value;
    const int matrices = op.sums_choices ? op.choices : 1;
    float factor = 1;
    if (op.squares) factor = rsqrtf(sum_of_shares(in_shared(op.squares)));
    sync_consumers();
    if (partials_ < 0) return;
    const auto sum_of = [&](int offset) {
      const float* partials = in_shared({Space::kShared, offset});
      float sum = 0;
#pragma unroll
      for (int piece = 0; piece < 3; ++piece)
        sum += piece < pieces ? partials[kTileRows * piece] : 0;
#pragma unroll 1
      for (int piece = 3; piece < pieces; ++piece) sum += partials[kTileRows * piece];
      return sum;
    };
    float y = sum_of(partials_);
#pragma unroll 1
    for (int i = 1; i < matrices; ++i) y += sum_of(partials_ + i * matrix);
    y = fmaf(y, factor, biases_[0]);
    if (epilogue.function != Function::kNone) y = evaluate(epilogue.function, y);
    y *= epilogue.scale;
    if (epilogue.combine != Combine::kNone) {
      const float second = fmaf(sum_of(partials_ + matrix), factor, biases_[1]);
      y = epilogue.combine == Combine::kAdd ? y + second : y * second;
    }
    y = convolved_.convolve(op.convolution, y);
    if (posted_ >= 0) mailbox.post(posted_, y);
    convolved_.store(op.convolution);
    if (op.output) write(op.output_type, op.output, feature_, y);
  }

 private:
  __device__ __forceinline__ void locate(const Gemv& op, int number) {
    const GemvTile tile(op, number);
    choice_ = tile.choice;
    columns_ = tile.columns;
    x_ = op.x.offset + (op.sums_choices ? tile.choice * op.k : 0) + tile.column;
  }

  bool finishes_ = false;
  int lane_ = 0, tiles_ = 0;
  int x_ = 0, columns_ = 0, choice_ = 0;  // of the warp's next tile
  int feature_ = 0, partials_ = -1,
      posted_ = -1;  // of the output that this thread finishes, if any
  float biases_[2] = {};
  ConvolvedFeature convolved_;
};

}  // namespace ssmrt::cuda::persistent
