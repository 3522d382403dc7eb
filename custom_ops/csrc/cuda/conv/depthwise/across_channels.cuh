// Small square filters with the channels last: a tiling across channels, all in registers.
//
// A thread owns a few channels of a strip of output columns, and walks down a band of rows. It
// keeps its filters and one row of sums for each output row that the current input row reaches, so
// it reads every input row once and needs no barrier. The lanes of a warp are neighbouring
// channels. Memory bounds 3 x 3 filters, and fp32 arithmetic the larger ones.
#pragma once

#include "cuda/arch/activation.cuh"
#include "cuda/arch/fast_divmod.cuh"
#include "cuda/arch/pdl.cuh"
#include "ops/depthwise_conv.h"

namespace ssmrt::cuda::depthwise {

inline constexpr int kStripThreads = 128;

template <int kTapCount, int kStep, int kChannelCount, int kColumnCount, int kRowsAhead,
          int kBlocks>
struct Strip {
  static constexpr int kTaps = kTapCount, kStride = kStep;
  static constexpr int kChannels = kChannelCount, kColumns = kColumnCount;
  static constexpr int kAhead = kRowsAhead;  // steps between loading an input and using it
  static constexpr int kResident = kBlocks;  // on an SM
  static constexpr int kInputs = (kColumns - 1) * kStride + kTaps;  // columns that it reads
  static constexpr int kOpen = (kTaps + kStride - 1) / kStride;     // output rows being summed
};

// The channels are cut into runs of `lanes` threads, and blockIdx.x counts the runs innermost. The
// threads of a run's blocks count (image, band, strip, lane).
struct StripPlan {
  FastDivmod runs, lanes, strips, bands;
  int band_rows;
};

template <class T, class S>
class StripWalker {
 public:
  // The input rows of one step, as stored.
  using Loaded = std::conditional_t<S::kChannels == 1, T, Vector<T, S::kChannels>>;
  struct Inputs {
    Loaded at[S::kStride][S::kInputs];
  };

  __device__ __forceinline__ StripWalker(const DepthwiseConv& op, const float* filters, int image,
                                         int first_row, int end_row, int column, int channel)
      : op_(op), channels_(op.channels) {
    const int input_column = column * S::kStride - static_cast<int>(op.columns.pad);
    next_row_ = first_row * S::kStride - static_cast<int>(op.rows.pad);
    end_row_ = min(next_row_ + (end_row - 1 - first_row) * S::kStride + S::kTaps,
                   static_cast<int>(op.rows.input));
    end_row_ = max(end_row_, 0);
    x_ = static_cast<const T*>(op.x) + channel +
         ((image * op.rows.input + next_row_) * op.columns.input + input_column) * op.channels;
    y_ = static_cast<T*>(op.y) + channel +
         ((image * op.rows.output + first_row) * op.columns.output + column) * op.channels;
    outputs_ = op.columns.output - column;
#pragma unroll
    for (int j = 0; j < S::kInputs; ++j) {
      present_ |= (static_cast<unsigned>(input_column + j) < op.columns.input) << j;
    }
#pragma unroll
    for (int c = 0; c < S::kChannels; ++c) {
      bias_[c] = op.bias ? op.bias[channel + c] : 0.0f;
#pragma unroll
      for (int tap = 0; tap < S::kTaps * S::kTaps; ++tap) {
        filters_[tap][c] = filters[c * S::kTaps * S::kTaps + tap];
      }
    }
  }

  // Starts loading the next step's rows. False if they are all padding.
  __device__ __forceinline__ bool load(Inputs& inputs) {
    bool any = false;
#pragma unroll
    for (int phase = 0; phase < S::kStride; ++phase) {
      const bool inside = static_cast<unsigned>(next_row_++) < static_cast<unsigned>(end_row_);
      const uint32_t present = inside ? present_ : 0;
#pragma unroll
      for (int j = 0; j < S::kInputs; ++j) {
        inputs.at[phase][j] = Loaded{};
        if (present >> j & 1) {
          inputs.at[phase][j] = *reinterpret_cast<const Loaded*>(x_ + int64_t{j} * channels_);
        }
      }
      x_ += op_.columns.input * op_.channels;
      any |= inside;
    }
    return any;
  }

  // Adds the step's inputs to the open rows, and shifts those by one. The shift is free, since the
  // first multiply-add reads one row's register and writes the next one's.
  __device__ __forceinline__ void add(const float (&x)[S::kStride][S::kInputs][S::kChannels]) {
#pragma unroll
    for (int age = S::kOpen - 1; age >= 0; --age) {
      each_sum([&](int column, int c, int i) {
        float sum = age ? sums_[age ? age - 1 : 0][i] : bias_[c];
#pragma unroll
        for (int tap = 0; tap < S::kStride * S::kTaps; ++tap) {
          const int whole = age * S::kStride * S::kTaps + tap;
          if (whole >= S::kTaps * S::kTaps) break;
          const float input = x[tap / S::kTaps][column * S::kStride + tap % S::kTaps][c];
          sum = fmaf(filters_[whole][c], input, sum);
        }
        sums_[age][i] = sum;
      });
    }
  }

  // The same for a step of padding.
  __device__ __forceinline__ void skip() {
#pragma unroll
    for (int age = S::kOpen - 1; age >= 0; --age) {
      each_sum(
          [&](int, int c, int i) { sums_[age][i] = age ? sums_[age ? age - 1 : 0][i] : bias_[c]; });
    }
  }

  // Writes the oldest open row.
  __device__ __forceinline__ void store() {
    activate(op_.activation, sums_[S::kOpen - 1]);
#pragma unroll
    for (int column = 0; column < S::kColumns; ++column) {
      float values[S::kChannels];
#pragma unroll
      for (int c = 0; c < S::kChannels; ++c) {
        values[c] = sums_[S::kOpen - 1][column * S::kChannels + c];
      }
      if (column < outputs_) store_floats(y_ + int64_t{column} * channels_, values);
    }
    y_ += op_.columns.output * op_.channels;
  }

  static __device__ __forceinline__ void upcast(const Inputs& inputs,
                                                float (&x)[S::kStride][S::kInputs][S::kChannels]) {
#pragma unroll
    for (int i = 0; i < S::kStride * S::kInputs; ++i) {
      const Loaded& loaded = inputs.at[i / S::kInputs][i % S::kInputs];
      if constexpr (S::kChannels == 1) {
        x[i / S::kInputs][i % S::kInputs][0] = to_float(loaded);
      } else {
        loaded.upcast(x[i / S::kInputs][i % S::kInputs]);
      }
    }
  }

 private:
  template <class Visit>
  static __device__ __forceinline__ void each_sum(Visit visit) {
#pragma unroll
    for (int i = 0; i < S::kColumns * S::kChannels; ++i) {
      visit(i / S::kChannels, i % S::kChannels, i);
    }
  }

  const DepthwiseConv& op_;
  const T* x_;
  T* y_;
  int channels_, next_row_, end_row_, outputs_;
  uint32_t present_ = 0;  // a bit for each input column that is not padding
  float filters_[S::kTaps * S::kTaps][S::kChannels], bias_[S::kChannels];
  float sums_[S::kOpen][S::kColumns * S::kChannels] = {};
};

template <class T, class S>
__global__ void __launch_bounds__(kStripThreads, S::kResident)
    depthwise_conv_channels(const __grid_constant__ DepthwiseConv op, const StripPlan plan) {
  constexpr int kFilter = S::kTaps * S::kTaps;
  pdl_launch_dependents();
  int index = blockIdx.x;
  const int run_channels = plan.lanes.value() * S::kChannels;
  const int first_channel = plan.runs.divmod(index) * run_channels;
  const int channels = min(run_channels, static_cast<int>(op.channels) - first_channel);

  // Neighbouring lanes' filters are too far apart for coalesced loads, so they go through shared
  // memory.
  float* filters = reinterpret_cast<float*>(shared_memory());
#pragma unroll 8
  for (int i = threadIdx.x; i < channels * kFilter; i += kStripThreads) {
    filters[i] = op.weight[int64_t{first_channel} * kFilter + i];
  }
  __syncthreads();

  index = index * kStripThreads + threadIdx.x;
  const int channel = plan.lanes.divmod(index) * S::kChannels;
  const int column = plan.strips.divmod(index) * S::kColumns;
  const int first_row = plan.bands.divmod(index) * plan.band_rows;
  if (index >= op.batch || channel >= channels) return pdl_wait();
  const int rows = min(plan.band_rows, static_cast<int>(op.rows.output) - first_row);

  using Walker = StripWalker<T, S>;
  Walker walker(op, filters + channel * kFilter, index, first_row, first_row + rows, column,
                first_channel + channel);
  pdl_wait();
  typename Walker::Inputs inputs[S::kAhead];
  bool inside[S::kAhead];
#pragma unroll
  for (int i = 0; i < S::kAhead; ++i) inside[i] = walker.load(inputs[i]);

  // Step `row` finishes that row of the band.
#pragma unroll 1
  for (int row = 1 - S::kOpen; row < rows; row += S::kAhead) {
#pragma unroll
    for (int i = 0; i < S::kAhead; ++i) {
      float x[S::kStride][S::kInputs][S::kChannels];
      Walker::upcast(inputs[i], x);
      const bool padding = !inside[i];
      inside[i] = walker.load(inputs[i]);
      if (S::kTaps > 3 && padding) {
        walker.skip();
      } else {
        walker.add(x);
      }
      if (row + i >= 0 && row + i < rows) walker.store();
    }
  }
}

}  // namespace ssmrt::cuda::depthwise
