// Any dense convolution as a GEMM on mma.sync, with M the pixels and K the taps and channels.
//
// A block of four warps owns a tile of y. cp.async gathers the windows and the weights into a ring
// of stages, and the ring's first weights are on their way before the previous kernel ends. In the
// smallest tile the warps split K, which shortens the critical path when the input is small. The
// sums meet in shared memory for the epilogue.
#pragma once

#include "cuda/arch/mma_step.cuh"
#include "cuda/arch/pdl.cuh"
#include "cuda/module/conv/moments.cuh"
#include "cuda/module/conv/pixels.cuh"
#include "cuda/module/functions.cuh"

namespace ssmrt::cuda::conv::implicit {

inline constexpr int kThreads = 128;

// A stage has kSteps steps of 64 bytes, each with the tile's pixels and then its weights.
template <int kRowCount, int kColumnCount, int kSplitCount, int kStepCount, int kStageCount>
struct Tile {
  static constexpr int kRows = kRowCount, kColumns = kColumnCount, kSplits = kSplitCount;
  static constexpr int kSteps = kStepCount, kStages = kStageCount;
  static constexpr int kWarpRows = kRows * kSplits / 4;
  static constexpr int kStepBytes = (kRows + kColumns) * 64 + 64;  // padded, for cp.async's banks
  static constexpr int kStageBytes = kSteps * kStepBytes;
  static constexpr int kPitch = kColumns + 8;  // of the sums; the padding ends in a row's moments
  static constexpr int kSumsBytes = kSplits * kRows * kPitch * sizeof(float);
};

struct Params {
  PixelGrid pixels;
  Axis rows, columns;
  OutputRows y, residual;
  const void *x, *weights, *scale;
  int64_t x_strides[3], scale_stride;
  const float* bias;
  Function function;
  Standardization norm;
  float inverse_inputs;
  bool is_matrix;                  // x has a row for each pixel, x_strides[2] apart
  bool has_vectors;                // in y, the residual and the bias
  int outputs, k, rounds;          // of a group; a round is a stage's share of K
  FastDivmod inputs, column_taps;  // inputs of a group
  FastDivmod column_tiles, groups;
  int weight_lines, scale_offset;  // in units of 128 bytes; in bytes of shared memory
};

struct Origin {
  int top, left, group;
};

template <class T>
__device__ __forceinline__ bool normalizes(const Params& params) {
  return sizeof(T) == 2 && params.norm.is_present;
}

// A thread copies the same 16 bytes of a round's K from several rows.
template <class T, class S>
class Loader {
 public:
  __device__ __forceinline__ Loader(const Params& params, Origin origin)
      : params_(params), first_k_(threadIdx.x % kLanes * kPerVector<T>) {
    const int row = threadIdx.x / kLanes;
    to_ = shared_address(shared_memory()) + threadIdx.x % kLanes / 4 * S::kStepBytes + row * 64 +
          threadIdx.x % 4 * 16;
    outputs_left_ = params.outputs - origin.left - row;
    weights_ = static_cast<const T*>(params.weights) +
               static_cast<int64_t>(origin.group * params.outputs + origin.left + row) * params.k;
    const T* x = static_cast<const T*>(params.x) + origin.group * params.inputs.value();
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      // Rows past the last pixel repeat it, and are not stored.
      const int index = min(origin.top + row + i * kPass, params.pixels.count - 1);
      tops_[i] = lefts_[i] = 0;
      corners_[i] = x + index * params.x_strides[2];
      if (params.is_matrix) continue;
      const Pixel pixel = params.pixels[index];
      tops_[i] = params.rows.first(pixel.row);
      lefts_[i] = params.columns.first(pixel.column);
      corners_[i] = x + pixel.image * params.x_strides[0] + tops_[i] * params.x_strides[1] +
                    lefts_[i] * params.x_strides[2];
    }
  }

  __device__ __forceinline__ void load_weights(int round, int stage) const {
    const int k = first_k_ + round * kLanes * kPerVector<T>;
#pragma unroll
    for (int row = 0; row < S::kColumns; row += kPass) {
      cp_async(to_ + stage * S::kStageBytes + (S::kRows + row) * 64,
               weights_ + (row * params_.k + k), k < params_.k && row < outputs_left_);
    }
  }

  __device__ __forceinline__ void load_pixels(int round, int stage) const {
    const int k = first_k_ + round * kLanes * kPerVector<T>;
    const uint32_t to = to_ + stage * S::kStageBytes;
    if (params_.is_matrix) {
#pragma unroll
      for (int i = 0; i < kPixels; ++i)
        cp_async(to + i * kPass * 64, corners_[i] + k, k < params_.k);
      return;
    }
    int down = k;
    const int channel = params_.inputs.divmod(down);
    const int across = params_.column_taps.divmod(down) * params_.columns.dilation;
    down *= params_.rows.dilation;
    const int64_t offset = down * params_.x_strides[1] + across * params_.x_strides[2] + channel;
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      cp_async(to + i * kPass * 64, corners_[i] + offset,
               k < params_.k && params_.rows.holds(tops_[i] + down) &&
                   params_.columns.holds(lefts_[i] + across));
    }
  }

 private:
  static constexpr int kLanes = 4 * S::kSteps, kPass = kThreads / kLanes;
  static constexpr int kPixels = S::kRows / kPass;

  const Params& params_;
  int first_k_, outputs_left_;
  uint32_t to_;
  const T *weights_, *corners_[kPixels];
  int tops_[kPixels], lefts_[kPixels];
};

// The input scale of the images that a tile touches, in shared memory.
template <class T, class S>
class InputScale {
 public:
  __device__ __forceinline__ InputScale(const Params& params, int top, int first_row) {
    if (!params.scale) return;
    const auto image_of = [&](int row) {
      return params.pixels[min(top + row, params.pixels.count - 1)].image;
    };
    first_image_ = image_of(0);
    count_ = (image_of(S::kRows - 1) + 1 - first_image_) * params.k;
#pragma unroll
    for (int i = 0; i < S::kWarpRows / 8; ++i) {
      rows_[i] =
          params.scale_offset + (image_of(first_row + 8 * i) - first_image_) * params.k * sizeof(T);
    }
  }

  __device__ __forceinline__ void load(const Params& params) const {
#pragma unroll 1
    for (int i = threadIdx.x * kPerVector<T>; i < count_; i += kThreads * kPerVector<T>) {
      int image = i;
      const int channel = params.inputs.divmod(image);
      cp_async(shared_address(shared_memory()) + params.scale_offset + i * sizeof(T),
               static_cast<const T*>(params.scale) + (first_image_ + image) * params.scale_stride +
                   channel);
    }
  }

  __device__ __forceinline__ void apply(Vector16<T> (&a)[S::kWarpRows / 8], int k) const {
#pragma unroll
    for (int i = 0; i < S::kWarpRows / 8; ++i) {
      a[i] = multiply(a[i], Vector16<T>::load(shared_memory() + rows_[i] + k * sizeof(T)));
    }
  }

 private:
  int first_image_ = 0, count_ = 0, rows_[S::kWarpRows / 8] = {};
};

// Adds up the splits, and finishes the tile. A thread keeps to eight columns.
template <class T, class S>
class Writer {
 public:
  __device__ __forceinline__ Writer(const Params& params, Origin origin)
      : params_(params),
        top_(origin.top),
        count_(params.outputs - origin.left - within()),
        column_(origin.group * params.outputs + origin.left + within()),
        end_(count_ > 0 ? min(S::kRows, params.pixels.count - top_) : 0) {
    if (params.bias && first_row() < end_) load(params.bias + column_, bias_);
  }

  __device__ __forceinline__ void load_residual(int row = first_row()) {
    if (params_.residual.data && row < end_) {
      load(params_.residual.at<T>(params_.pixels, top_ + row) + column_, residual_);
    }
  }

  __device__ __forceinline__ void write(const float* partial) {
#pragma unroll 1
    for (int row = first_row(); row < end_; row += kThreads / kLanes) {
      float values[8], more[8], scale = 1;
      const auto sums = [&](int split) { return partial + (split * S::kRows + row) * S::kPitch; };
      load_floats(sums(0) + within(), values);
#pragma unroll
      for (int split = 1; split < S::kSplits; ++split) {
        load_floats(sums(split) + within(), more);
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] += more[i];
      }
      if (normalizes<T>(params_)) {
        float2 moments = {};
#pragma unroll
        for (int split = 0; split < S::kSplits; ++split) {
          const float2 part = *reinterpret_cast<const float2*>(sums(split) + S::kColumns);
          moments.x += part.x, moments.y += part.y;
        }
        scale = standardizing_scale(params_.norm, moments, params_.inverse_inputs);
      }
      bias_.upcast(more);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = fmaf(values[i], scale, more[i]);
      activate<T>(params_.function, values);
      if (params_.residual.data) {
        residual_.upcast(more);
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] += more[i];
        load_residual(row + kThreads / kLanes);
      }
      T* to = params_.y.at<T>(params_.pixels, top_ + row) + column_;
      if (params_.has_vectors) {
        store_floats(to, values);
        continue;
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (i < count_) to[i] = from_float<T>(values[i]);
      }
    }
  }

 private:
  static constexpr int kLanes = S::kColumns / 8;

  static __device__ __forceinline__ int first_row() { return threadIdx.x / kLanes; }
  static __device__ __forceinline__ int within() { return threadIdx.x % kLanes * 8; }

  template <class U>
  __device__ __forceinline__ void load(const U* from, Vector<U, 8>& vector) const {
    if (params_.has_vectors) {
      vector = Vector<U, 8>::load(from);
      return;
    }
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = i < count_ ? to_float(from[i]) : 0;
    vector = Vector<U, 8>::downcast(values);
  }

  const Params& params_;
  int top_, count_, column_, end_;
  Vector<float, 8> bias_ = {};
  Vector<T, 8> residual_ = {};
};

template <class T, class S>
__global__ void __launch_bounds__(kThreads, S::kWarpRows == 16 ? 4 : 2)
    implicit_gemm(const __grid_constant__ Params params) {
  constexpr int kCount = kPerVector<T>, kDown = S::kWarpRows / 8, kAcross = S::kColumns / 8;
  pdl_launch_dependents();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int split = warp % S::kSplits, first_row = warp / S::kSplits * S::kWarpRows + lane / 4;
  int index = blockIdx.x;
  const int left = params.column_tiles.divmod(index) * S::kColumns;
  const int group = params.groups.divmod(index);
  const Origin origin{index * S::kRows, left, group};
  const Loader<T, S> loader(params, origin);
  const int early = min(params.rounds, S::kStages - 1);
#pragma unroll 1
  for (int round = 0; round < early; ++round) loader.load_weights(round, round);
#pragma unroll 1
  for (int64_t line = int64_t{blockIdx.x} * kThreads + threadIdx.x; line < params.weight_lines;
       line += int64_t{gridDim.x} * kThreads) {
    prefetch_to_l2(static_cast<const char*>(params.weights) + 128 * line);
  }
  Writer<T, S> writer(params, origin);
  const InputScale<T, S> scale(params, origin.top, first_row);

  pdl_wait();
  scale.load(params);
#pragma unroll 1
  for (int round = 0; round < S::kStages - 1; ++round) {
    if (round < early) loader.load_pixels(round, round);
    cp_async_commit();
  }
  writer.load_residual();

  float sums[kDown / 2][kAcross][4] = {};
  Moments moments[kDown];
#pragma unroll 1
  for (int round = 0, stage = 0; round < params.rounds; ++round) {
    cp_async_wait<S::kStages - 2>();
    __syncthreads();
    if (const int next = round + S::kStages - 1; next < params.rounds) {
      const int emptied = stage ? stage - 1 : S::kStages - 1;
      loader.load_pixels(next, emptied);
      loader.load_weights(next, emptied);
    }
    cp_async_commit();
#pragma unroll(sizeof(T) == 2 ? 2 : 1)
    for (int turn = 0; turn < S::kSteps / S::kSplits; ++turn) {
      const int step = turn * S::kSplits + split;
      const char* rows = shared_memory() + stage * S::kStageBytes + step * S::kStepBytes;
      Vector16<T> a[kDown], b[kAcross];
#pragma unroll
      for (int i = 0; i < kDown; ++i)
        a[i] = Vector16<T>::load(rows + (first_row + 8 * i) * 64 + lane % 4 * 16);
#pragma unroll
      for (int j = 0; j < kAcross; ++j)
        b[j] = Vector16<T>::load(rows + (S::kRows + 8 * j) * 64 + lane * 16);
      const int k = ((round * S::kSteps + step) * 4 + lane % 4) * kCount;
      if (params.scale && k < params.k) scale.apply(a, k);
      mma_step<T>(sums, a, b);
      if (normalizes<T>(params)) {
#pragma unroll
        for (int i = 0; i < kDown; ++i) moments[i].add(a[i]);
      }
    }
    stage = stage + 1 == S::kStages ? 0 : stage + 1;
  }

  __syncthreads();
  float* partial = reinterpret_cast<float*>(shared_memory());
#pragma unroll
  for (int i = 0; i < kDown; ++i) {
    auto* pairs =
        reinterpret_cast<float2*>(partial + (split * S::kRows + first_row + 8 * i) * S::kPitch);
#pragma unroll
    for (int j = 0; j < kAcross; ++j) {
      pairs[4 * j + lane % 4] = {sums[i / 2][j][i % 2 * 2], sums[i / 2][j][i % 2 * 2 + 1]};
    }
    if (normalizes<T>(params)) pairs[4 * kAcross + lane % 4] = moments[i].of_row();
  }
  __syncthreads();
  writer.write(partial);
}

}  // namespace ssmrt::cuda::conv::implicit
