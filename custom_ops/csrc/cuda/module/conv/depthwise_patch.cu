// Depthwise filters on small inputs, where latency is the bound, and short filters along one axis.
// A thread owns a few channels of a patch of outputs. It has its filters in registers before the
// previous kernel ends, and then asks for all its inputs at once. A warp's lanes are neighbouring
// channels, and overlapping patches are read again from the caches.
#include "cuda/arch/pdl.cuh"
#include "cuda/module/conv/pixels.cuh"
#include "cuda/module/functions.cuh"

namespace ssmrt::cuda::conv {
namespace {

constexpr int kThreads = 128;

template <int kRowTapCount, int kColumnTapCount, int kStep, int kChannelCount, int kRowCount,
          int kColumnCount>
struct Patch {
  static constexpr int kRowTaps = kRowTapCount, kColumnTaps = kColumnTapCount, kStride = kStep;
  static constexpr int kChannels = kChannelCount, kRows = kRowCount, kColumns = kColumnCount;
  static constexpr int kInputRows = (kRows - 1) * kStride + kRowTaps;
  static constexpr int kInputColumns = (kColumns - 1) * kStride + kColumnTaps;
};

// Calls visit(Patch) for the filter, if there is one.
template <class Visit>
bool with_patch(const Filter& filter, Visit visit) {
  const auto attempt = [&](auto patch) {
    using P = decltype(patch);
    const auto fits = [](const Window& window, int taps) {
      return window.taps == taps && window.stride == P::kStride && window.dilation == 1;
    };
    return fits(filter.rows, P::kRowTaps) && fits(filter.columns, P::kColumnTaps) &&
           (visit(patch), true);
  };
  return attempt(Patch<1, 4, 1, 4, 1, 8>()) || attempt(Patch<3, 3, 1, 2, 2, 4>()) ||
         attempt(Patch<3, 3, 2, 2, 1, 4>()) || attempt(Patch<5, 5, 1, 1, 2, 4>()) ||
         attempt(Patch<5, 5, 2, 1, 1, 4>()) || attempt(Patch<7, 7, 1, 1, 2, 4>());
}

// Strides within an image have 32 bits.
struct Images {
  void* data;
  int64_t image_stride;
  int row_stride, column_stride;

  explicit Images(const Strided& tensor)
      : data(tensor.data),
        image_stride(tensor.strides[0]),
        row_stride(tensor.strides[1]),
        column_stride(tensor.strides[2]) {}

  template <class T>
  __device__ __forceinline__ T* at(int image, int row, int column, int channel) const {
    return static_cast<T*>(data) + image * image_stride +
           (row * row_stride + column * column_stride + channel);
  }
};

struct Params {
  Images x, y;
  Axis rows, columns;
  FastDivmod lanes, across, down;
  int batch, channels, output_rows, output_columns;
  const float *weight, *bias;
  Function function;
};

template <class T, class P>
__global__ void __launch_bounds__(kThreads) depthwise_patch(const __grid_constant__ Params params) {
  constexpr int kChannels = P::kChannels;
  using Loaded = std::conditional_t<kChannels == 1, T, Vector<T, kChannels>>;
  pdl_launch_dependents();
  int image = blockIdx.x * kThreads + threadIdx.x;
  const int channel = params.lanes.divmod(image) * kChannels;
  const int column = params.across.divmod(image) * P::kColumns;
  const int row = params.down.divmod(image) * P::kRows;
  float filters[P::kRowTaps * P::kColumnTaps][kChannels], bias[kChannels] = {};
#pragma unroll
  for (int tap = 0; tap < P::kRowTaps * P::kColumnTaps; ++tap) {
    load_floats(params.weight + (tap * params.channels + channel), filters[tap]);
  }
  if (params.bias) load_floats(params.bias + channel, bias);
  const int top = params.rows.first(row), left = params.columns.first(column);
  const T* corner = params.x.at<T>(image, top, left, channel);
  pdl_wait();
  if (image >= params.batch) return;

  Loaded inputs[P::kInputRows][P::kInputColumns] = {};
#pragma unroll
  for (int i = 0; i < P::kInputRows; ++i) {
#pragma unroll
    for (int j = 0; j < P::kInputColumns; ++j) {
      if (params.rows.holds(top + i) && params.columns.holds(left + j)) {
        inputs[i][j] = *reinterpret_cast<const Loaded*>(
            corner + (i * params.x.row_stride + j * params.x.column_stride));
      }
    }
  }
  float sums[P::kRows * P::kColumns * kChannels];
#pragma unroll
  for (int i = 0; i < P::kRows * P::kColumns * kChannels; ++i) sums[i] = bias[i % kChannels];
#pragma unroll
  for (int i = 0; i < P::kInputRows; ++i) {
    float x[P::kInputColumns][kChannels];
#pragma unroll
    for (int j = 0; j < P::kInputColumns; ++j) {
      load_floats(reinterpret_cast<const T*>(&inputs[i][j]), x[j]);
    }
#pragma unroll
    for (int r = 0; r < P::kRows; ++r) {
      const int down = i - r * P::kStride;
      if (down < 0 || down >= P::kRowTaps) continue;
#pragma unroll
      for (int across = 0; across < P::kColumnTaps; ++across) {
#pragma unroll
        for (int at = 0; at < P::kColumns * kChannels; ++at) {
          float& sum = sums[r * P::kColumns * kChannels + at];
          sum = fmaf(filters[down * P::kColumnTaps + across][at % kChannels],
                     x[at / kChannels * P::kStride + across][at % kChannels], sum);
        }
      }
    }
  }
  if (params.function == Function::kSilu) {
    activate<T>(Function::kSilu, sums);
  } else if (params.function == Function::kHardSwish) {
    activate<T>(Function::kHardSwish, sums);
  } else if (params.function != Function::kNone) {
    const float ceiling = params.function == Function::kRelu6 ? 6 : INFINITY;
#pragma unroll
    for (float& sum : sums) sum = min_or_nan(max_or_nan(sum, 0), ceiling);
  }
#pragma unroll
  for (int at = 0; at < P::kRows * P::kColumns; ++at) {
    const int i = row + at / P::kColumns, j = column + at % P::kColumns;
    float values[kChannels];
#pragma unroll
    for (int c = 0; c < kChannels; ++c) values[c] = sums[at * kChannels + c];
    if (i < params.output_rows && j < params.output_columns) {
      store_floats(params.y.at<T>(image, i, j, channel), values);
    }
  }
}

}  // namespace

std::optional<Declined> depthwise_patch_declines(const Conv& conv, const Context&) {
  const Filter& filter = conv.filter;
  const Window &rows = filter.rows, &columns = filter.columns;
  if (conv.x.type != filter.type) return Declined::kType;
  constexpr Function kKnown[] = {Function::kNone, Function::kRelu, Function::kRelu6,
                                 Function::kSilu, Function::kHardSwish};
  if (conv.residual.data || conv.input_scale.data || filter.outputs != filter.inputs ||
      !std::count(std::begin(kKnown), std::end(kKnown), conv.function)) {
    return Declined::kOption;
  }
  int count = 0;
  if (!with_patch(filter, [&](auto patch) { count = patch.kChannels; })) return Declined::kShape;
  if (!comes_in_vectors(conv.x, {conv.batch, rows.input, columns.input, filter.inputs}, count) ||
      !comes_in_vectors(conv.y, {conv.batch, rows.output, columns.output, filter.inputs}, count) ||
      !aligned(16, conv.bias)) {
    return Declined::kAlignment;
  }
  const auto extent = [&](const Strided& tensor) {
    return (rows.input + 2 * rows.output + 16) * std::abs(tensor.strides[1]) +
           (columns.input + 2 * columns.output + 16) * std::abs(tensor.strides[2]);
  };
  if (std::max({extent(conv.x), extent(conv.y), pixels_of(conv) * filter.inputs}) > 1 << 30) {
    return Declined::kTooLarge;
  }
  return std::nullopt;
}

void run_depthwise_patch(const Conv& conv, const Context& context) {
  const Filter& filter = conv.filter;
  with_patch(filter, [&](auto patch) {
    using P = decltype(patch);
    const int64_t lanes = filter.inputs / P::kChannels;
    const int64_t across = ceil_div(filter.columns.output, P::kColumns);
    const int64_t down = ceil_div(filter.rows.output, P::kRows);
    const Params params{Images(conv.x),
                        Images(conv.y),
                        Axis(filter.rows),
                        Axis(filter.columns),
                        FastDivmod(lanes),
                        FastDivmod(across),
                        FastDivmod(down),
                        narrow(conv.batch),
                        narrow(filter.inputs),
                        narrow(filter.rows.output),
                        narrow(filter.columns.output),
                        static_cast<const float*>(conv.packed),
                        conv.bias,
                        conv.function};
    with_type(filter.type, [&](auto type) {
      launch_pdl(depthwise_patch<decltype(type), P>,
                 ceil_div(conv.batch * down * across * lanes, kThreads), kThreads, 0, context,
                 params);
    });
  });
}

}  // namespace ssmrt::cuda::conv
