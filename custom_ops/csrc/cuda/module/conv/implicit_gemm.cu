// Any dense convolution as a GEMM on mma.sync, with M the pixels and K the taps and channels.
//
// A warp loads both operands of its tile straight into registers, a few steps ahead, so the main
// loop has no barrier and no shared memory. L1 serves what a block's warps have in common. When
// there are too few tiles to fill the GPU, warps split K instead, and each then has all or most of
// its weights before the previous kernel ends. The sums meet in shared memory for the epilogue.
#include <cstdlib>

#include "cuda/arch/pdl.cuh"
#include "cuda/module/conv/pixels.cuh"
#include "cuda/module/functions.cuh"
#include "cuda/module/mma_step.cuh"

namespace ssmrt::cuda::conv {
namespace {

constexpr int kMaxWarps = 8;
constexpr int kMaxScaleBytes = 24 << 10;

template <int kRowCount, int kColumnCount, int kSteps, int kBlocks>
struct Tile {
  static constexpr int kRows = kRowCount, kColumns = kColumnCount;
  static constexpr int kAhead = kSteps, kResident = kBlocks;
};

struct Params {
  PixelGrid pixels;
  Axis rows, columns;
  OutputRows y, residual;
  const void *x, *weights, *scale;
  int64_t x_strides[3], scale_stride;
  const float* bias;
  Function function;
  bool has_vectors;                // in y, the residual and the bias
  int outputs, k, steps;           // of a group
  FastDivmod inputs, column_taps;  // inputs of a group
  FastDivmod column_blocks, groups;
  int down_bits, across_bits, splits;  // a block's warps
  int weight_lines, scale_offset;      // in units of 128 bytes; in bytes of shared memory
};

template <class T>
__device__ __forceinline__ uint32_t multiply_words(uint32_t a, uint32_t b) {
  if constexpr (sizeof(T) == 4) {
    return __float_as_uint(__uint_as_float(a) * __uint_as_float(b));
  } else {
    const float2 left = unpack<T>(a), right = unpack<T>(b);
    return pack<T>(left.x * right.x, left.y * right.y);
  }
}

// Adds up the splits, and finishes the block's tile. A thread keeps to eight columns.
template <class T>
class TileWriter {
 public:
  __device__ __forceinline__ TileWriter(const Params& params, int group, int top, int left,
                                        int height, int width)
      : params_(params), top_(top), end_(min(height, params.pixels.count - top)) {
    const int bits = __ffs(width) - 4;
    row_ = threadIdx.x >> bits;
    row_step_ = blockDim.x >> bits;
    within_ = 8 * (threadIdx.x & (width / 8 - 1));
    count_ = params.outputs - left - within_;
    column_ = group * params.outputs + left + within_;
    if (count_ <= 0) end_ = 0;
    if (params.bias && row_ < end_) load(params.bias + column_, bias_);
  }

  __device__ __forceinline__ void load_residual(int row) {
    if (params_.residual.data && row < end_) {
      load(params_.residual.at<T>(params_.pixels, top_ + row) + column_, residual_);
    }
  }
  __device__ __forceinline__ void load_first_residual() { load_residual(row_); }

  __device__ __forceinline__ void write(const float* partial, int pitch, int split_pitch) {
#pragma unroll 1
    for (int row = row_; row < end_; row += row_step_) {
      float values[8], more[8];
      bias_.upcast(values);
#pragma unroll 2
      for (int split = 0; split < params_.splits; ++split) {
        load_floats(partial + split * split_pitch + row * pitch + within_, more);
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] += more[i];
      }
      activate<T>(params_.function, values);
      if (params_.residual.data) {
        residual_.upcast(more);
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] += more[i];
        load_residual(row + row_step_);
      }
      T* to = params_.y.at<T>(params_.pixels, top_ + row) + column_;
      if (params_.has_vectors) {
        store_floats(to, values);
      } else {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          if (i < count_) to[i] = from_float<T>(values[i]);
        }
      }
    }
  }

 private:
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
  int top_, end_, row_, row_step_, within_, count_, column_;
  Vector<float, 8> bias_ = {};
  Vector<T, 8> residual_ = {};
};

template <class T, class S>
__global__ void __launch_bounds__(32 * kMaxWarps, sizeof(T) == 4 ? 1 : S::kResident)
    implicit_gemm(const __grid_constant__ Params params) {
  constexpr int kCount = kPerVector<T>, kDown = S::kRows / 8, kAcross = S::kColumns / 8;
  pdl_launch_dependents();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int height = S::kRows << params.down_bits, width = S::kColumns << params.across_bits;
  int top = blockIdx.x;
  const int left = params.column_blocks.divmod(top) * width, group = params.groups.divmod(top);
  top *= height;
  const int first_column = (warp * S::kColumns) & (width - 1);
  const int first_row = ((warp >> params.across_bits) * S::kRows & (height - 1)) + lane / 4;
  const int split = warp >> (params.across_bits + params.down_bits);
  const bool has_work = left + first_column < params.outputs;
  const int end_k = has_work ? params.k : 0, k_step = 4 * kCount * params.splits;
  const int first_k = (4 * split + lane % 4) * kCount;

  Vector16<T> a[S::kAhead][kDown], b[S::kAhead][kAcross];
  const int output = left + first_column + lane / 4;
  const T* weights = static_cast<const T*>(params.weights) +
                     static_cast<int64_t>(group * params.outputs + output) * params.k;
  const auto load_weights = [&](Vector16<T>(&to)[kAcross], int k) {
#pragma unroll
    for (int j = 0; j < kAcross; ++j) {
      to[j] = {};
      if (k < end_k && output + 8 * j < params.outputs) {
        to[j] = Vector16<T>::load(weights + (8 * j * params.k + k));
      }
    }
  };
#pragma unroll
  for (int d = 0; d < S::kAhead; ++d) load_weights(b[d], first_k + d * k_step);
  const int64_t thread = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
#pragma unroll 1
  for (int64_t line = thread; line < params.weight_lines; line += int64_t{gridDim.x} * blockDim.x) {
    prefetch_to_l2(static_cast<const char*>(params.weights) + 128 * line);
  }
  TileWriter<T> writer(params, group, top, left, height, width);

  // Rows past the last pixel repeat it, and are not stored.
  const T* corners[kDown];
  int tops[kDown], lefts[kDown], scale_rows[kDown];
  const int inputs = params.inputs.value(), first_image = params.pixels[top].image;
#pragma unroll
  for (int i = 0; i < kDown; ++i) {
    const Pixel pixel = params.pixels[min(top + first_row + 8 * i, params.pixels.count - 1)];
    tops[i] = params.rows.first(pixel.row);
    lefts[i] = params.columns.first(pixel.column);
    corners[i] = static_cast<const T*>(params.x) + pixel.image * params.x_strides[0] +
                 tops[i] * params.x_strides[1] + lefts[i] * params.x_strides[2] + group * inputs;
    scale_rows[i] = (pixel.image - first_image) * inputs;
    asm volatile("" : "+l"(corners[i]));  // so that this is worked out before the wait
  }
  const auto load_pixels = [&](Vector16<T>(&to)[kDown], int k) {
    int down = k, across = 0;
    int64_t offset = k;
    if (inputs == params.k) {
      down = 0;
    } else {
      offset = params.inputs.divmod(down);
      across = params.column_taps.divmod(down) * params.columns.dilation;
      down *= params.rows.dilation;
      offset += down * params.x_strides[1] + across * params.x_strides[2];
    }
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
      to[i] = {};
      if (k < end_k && params.rows.holds(tops[i] + down) && params.columns.holds(lefts[i] + across)) {
        __builtin_assume(__isGlobal(corners[i]));
        to[i] = Vector16<T>::load(corners[i] + offset);
      }
    }
  };

  pdl_wait();
#pragma unroll
  for (int d = 0; d < S::kAhead; ++d) load_pixels(a[d], first_k + d * k_step);
  writer.load_first_residual();
  T* scales = reinterpret_cast<T*>(shared_memory() + params.scale_offset);
  if (params.scale) {
    const int last_image = params.pixels[min(top + height, params.pixels.count) - 1].image;
#pragma unroll 1
    for (int i = threadIdx.x * kCount; i < (last_image + 1 - first_image) * inputs;
         i += blockDim.x * kCount) {
      int image = i;
      const int channel = params.inputs.divmod(image);
      Vector16<T>::load(static_cast<const T*>(params.scale) +
                        (first_image + image) * params.scale_stride + channel)
          .store(scales + i);
    }
    __syncthreads();
  }

  float sums[kDown / 2][kAcross][4] = {};
#pragma unroll 1
  for (int k = first_k; k - lane % 4 * kCount < end_k;) {
#pragma unroll
    for (int d = 0; d < S::kAhead; ++d, k += k_step) {
      const int warp_k = k - lane % 4 * kCount;
      if (warp_k >= end_k) break;
      if (params.scale && k < end_k) {
#pragma unroll
        for (int i = 0; i < kDown; ++i) {
          const auto factors = Vector16<T>::load(scales + scale_rows[i] + k);
#pragma unroll
          for (int w = 0; w < 4; ++w) {
            a[d][i].words[w] = multiply_words<T>(a[d][i].words[w], factors.words[w]);
          }
        }
      }
      mma_step<T>(sums, a[d], b[d]);
      if (warp_k + S::kAhead * k_step < end_k) {
        load_pixels(a[d], k + S::kAhead * k_step);
        load_weights(b[d], k + S::kAhead * k_step);
      }
    }
  }

  const int pitch = width + 8;
  float* partial = reinterpret_cast<float*>(shared_memory());
  float* own = partial + (split * height + first_row) * pitch + first_column + lane % 4 * 2;
#pragma unroll
  for (int i = 0; i < kDown; ++i) {
#pragma unroll
    for (int j = 0; j < kAcross; ++j) {
      const float* pair = &sums[i / 2][j][i % 2 * 2];
      *reinterpret_cast<float2*>(own + 8 * i * pitch + 8 * j) = {pair[0], pair[1]};
    }
  }
  __syncthreads();
  writer.write(partial, pitch, height * pitch);
}

// The most bytes of the input scale that `height` pixels in a row need.
int64_t scale_bytes(const Conv& conv, int64_t height) {
  if (!conv.input_scale.data) return 0;
  const int64_t images = ceil_div(height - 1, pixels_of(conv) / conv.batch) + 1;
  return std::min(images, conv.batch) * conv.filter.inputs * size_of(conv.filter.type);
}

struct Warps {
  int down_bits = 0, across_bits = 0, splits = 1;

  int count() const { return splits << (down_bits + across_bits); }
};

// Splits K until the GPU is full or a warp can load all its steps at once. A block then grows as
// long as enough blocks remain, and towards a square, which shares the most through L1.
template <class S>
Warps arrange_warps(const Conv& conv, int64_t steps, const Device& device) {
  const int64_t down = ceil_div(pixels_of(conv), S::kRows), groups = conv.filter.groups;
  const int64_t across = ceil_div(conv.filter.outputs / groups, S::kColumns);
  Warps warps;
  const int64_t room = int64_t{kMaxWarps} * S::kResident * device.sm_count / (down * across * groups);
  warps.splits = std::clamp<int64_t>(std::min(room, ceil_div(steps, S::kAhead)), 1, kMaxWarps);
  if (const char* s = getenv("IG_SPLITS")) warps.splits = std::min<int64_t>(atoi(s), steps);
  const int most = getenv("IG_WARPS") ? atoi(getenv("IG_WARPS")) : 4;
  while (2 * warps.count() <= most) {
    const int64_t blocks_down = ceil_div(down, 1 << warps.down_bits);
    const int64_t blocks_across = ceil_div(across, 1 << warps.across_bits);
    if (blocks_down * blocks_across * groups < 2 * device.sm_count) break;
    const int height = S::kRows << warps.down_bits, width = S::kColumns << warps.across_bits;
    if (width <= height && (blocks_across % 2 == 0 || blocks_across > 8)) {
      ++warps.across_bits;
    } else if (scale_bytes(conv, 2 * height) <= kMaxScaleBytes) {
      ++warps.down_bits;
    } else {
      break;
    }
  }
  return warps;
}

template <class S>
void run_tiles(const Conv& conv, const Context& context) {
  const Filter& filter = conv.filter;
  const int64_t inputs = filter.inputs / filter.groups, outputs = filter.outputs / filter.groups;
  const int64_t k = inputs * taps_of(filter), size = size_of(filter.type);
  narrow(k * S::kColumns);
  const int steps = ceil_div(k * size, 64);
  const Warps warps = arrange_warps<S>(conv, steps, context.device());
  const int height = S::kRows << warps.down_bits, width = S::kColumns << warps.across_bits;
  const int64_t column_blocks = ceil_div(outputs, width);
  const int partial_bytes = warps.splits * height * (width + 8) * sizeof(float);
  const bool has_all_weights = steps <= warps.splits * S::kAhead;
  const int64_t prefetched = std::min<int64_t>(filter.outputs * k * size, context.device().l2_bytes / 4);
  const Params params{
      PixelGrid(conv),
      Axis(filter.rows),
      Axis(filter.columns),
      OutputRows(conv, conv.y),
      OutputRows(conv, conv.residual),
      conv.x.data,
      conv.packed,
      conv.input_scale.data,
      {conv.x.strides[0], conv.x.strides[1], conv.x.strides[2]},
      conv.input_scale.strides[0],
      conv.bias,
      conv.function,
      has_output_vectors(conv, conv.y) && has_output_vectors(conv, conv.residual) &&
          aligned(16, conv.bias),
      narrow(outputs),
      static_cast<int>(k),
      steps,
      FastDivmod(inputs),
      FastDivmod(filter.columns.taps),
      FastDivmod(column_blocks),
      FastDivmod(filter.groups),
      warps.down_bits,
      warps.across_bits,
      warps.splits,
      has_all_weights ? 0 : static_cast<int>(prefetched / 128),
      partial_bytes};
  with_type(filter.type, [&](auto t) {
    launch_pdl(implicit_gemm<decltype(t), S>,
               ceil_div(pixels_of(conv), height) * filter.groups * column_blocks,
               32 * warps.count(), partial_bytes + scale_bytes(conv, height), context, params);
  });
}

}  // namespace

bool implicit_gemm_scales(const Conv& conv) {
  const Filter& filter = conv.filter;
  return filter.groups == 1 && taps_of(filter) == 1 && conv.input_scale.type == filter.type &&
         comes_in_vectors(conv.input_scale, {conv.batch, filter.inputs}, 16 / size_of(filter.type)) &&
         scale_bytes(conv, 32) <= kMaxScaleBytes;
}

void run_implicit_gemm(const Conv& conv, WarpTile tile, const Context& context) {
  if (tile == WarpTile::k16x32) return run_tiles<Tile<16, 32, 3, 2>>(conv, context);
  if (tile == WarpTile::k32x32) return run_tiles<Tile<32, 32, 2, 1>>(conv, context);
  run_tiles<Tile<32, 64, 2, 1>>(conv, context);
}

}  // namespace ssmrt::cuda::conv
