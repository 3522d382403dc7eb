// Shared by the kernels that tile across space. A block owns a patch of the output: a rectangle of
// one image in a few planes (channels). It moves the patch and its inputs between shared memory and
// global memory, in either layout.
#pragma once

#include <algorithm>

#include "cuda/arch/fast_divmod.cuh"
#include "cuda/arch/ptx_sm80.cuh"
#include "cuda/runtime/launch.cuh"
#include "ops/depthwise_conv.h"

namespace ssmrt::cuda::depthwise {

struct Point {
  int plane, row, column;
};

struct Box {
  FastDivmod planes, rows, columns;

  SSMRT_INLINE int size() const { return planes.value() * rows.value() * columns.value(); }
};

// How a block's threads cover a box. Each takes a starting point, in memory order, and kSteps
// points from there: down the rows or, if there are few rows, along the columns.
struct Sweep {
  static constexpr int kSteps = 8;

  Box starts;
  Point step;

  Sweep(int64_t planes, int64_t rows, int64_t columns) {
    if (rows >= kSteps / 2) {
      rows = ceil_div(rows, kSteps);
      step = {0, static_cast<int>(rows), 0};
    } else {
      columns = round_up(ceil_div(columns, kSteps), 2);  // even columns may be kept apart from odd
      step = {0, 0, static_cast<int>(columns)};
    }
    starts = {FastDivmod(planes), FastDivmod(rows), FastDivmod(columns)};
  }

  // Calls visit(start, exists) for this thread's starts; exists(i) says if point i is in `size`.
  template <class Visit>
  __device__ __forceinline__ void each(bool channels_last, const Point& size, Visit visit) const {
#pragma unroll 1
    for (int index = threadIdx.x; index < starts.size(); index += blockDim.x) {
      int outer = index;
      const int inner = (channels_last ? starts.planes : starts.columns).divmod(outer);
      const int middle = (channels_last ? starts.columns : starts.rows).divmod(outer);
      const Point at = channels_last ? Point{inner, outer, middle} : Point{outer, middle, inner};
      if (at.plane >= size.plane || at.row >= size.row || at.column >= size.column) continue;
      const int room = step.row ? size.row - at.row : size.column - at.column;
      visit(at, [&](int i) { return i * (step.row + step.column) < room; });
    }
  }
};

// The inputs along an axis that `outputs` neighbouring outputs read, padding included.
SSMRT_INLINE int64_t reach(const DepthwiseConv::Axis& axis, int64_t outputs) {
  return (outputs - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1;
}

// An image's strides in memory.
struct Layout {
  Point stride;
  int64_t image_stride;

  Layout(bool channels_last, int planes, int rows, int columns)
      : stride(channels_last ? Point{1, columns * planes, planes}
                             : Point{rows * columns, columns, 1}),
        image_stride(planes * rows * columns) {}

  __device__ __forceinline__ int offset(const Point& at) const {
    return at.plane * stride.plane + at.row * stride.row + at.column * stride.column;
  }
};

struct Patches {
  Box outputs;             // of one patch
  Box grid;                // of patches in an image
  Sweep reading, writing;  // reading covers the most inputs that are not padding
  Layout x, y;
  FastDivmod multiplier;

  Patches(const DepthwiseConv& op, int64_t planes, int64_t rows, int64_t columns)
      : outputs{FastDivmod(planes), FastDivmod(rows), FastDivmod(columns)},
        grid{FastDivmod(ceil_div(op.channels * op.multiplier, planes)),
             FastDivmod(ceil_div(op.rows.output, rows)),
             FastDivmod(ceil_div(op.columns.output, columns))},
        reading(planes, std::min(reach(op.rows, rows), op.rows.input),
                std::min(reach(op.columns, columns), op.columns.input)),
        writing(planes, rows, std::min(columns, op.columns.output)),
        x(op.channels_last, op.channels, op.rows.input, op.columns.input),
        y(op.channels_last, op.channels * op.multiplier, op.rows.output, op.columns.output),
        multiplier(op.multiplier) {}
};

template <class T>
class Patch {
 public:
  // Patches of neighbouring planes run together, since with the channels last they share sectors.
  __device__ __forceinline__ Patch(const DepthwiseConv& op, const Patches& patches)
      : op_(op), patches_(patches), image_(blockIdx.x) {
    const Box& grid = patches.grid;
    const Point number{grid.planes.divmod(image_), grid.rows.divmod(image_),
                       grid.columns.divmod(image_)};
    const Box& box = patches.outputs;
    first = {number.plane * box.planes.value(), number.row * box.rows.value(),
             number.column * box.columns.value()};
    size = {min(box.planes.value(), static_cast<int>(op.channels * op.multiplier) - first.plane),
            min(box.rows.value(), static_cast<int>(op.rows.output) - first.row),
            min(box.columns.value(), static_cast<int>(op.columns.output) - first.column)};
  }

  __device__ __forceinline__ float bias(int plane) const {
    return op_.bias && plane < size.plane ? op_.bias[first.plane + plane] : 0.0f;
  }

  // Zeroes `bytes` of shared memory. After a barrier, it stores each input that is not padding as
  // type Kept, at index place(point). The point is relative to the patch's first input.
  template <class Kept, class Place>
  __device__ __forceinline__ void read(int bytes, Place place) const {
    for (int at = 16 * threadIdx.x; at < bytes; at += 16 * blockDim.x) {
      Vector<float, 4>{}.store(shared_memory() + at);
    }
    __syncthreads();
    const int top = first.row * op_.rows.stride - op_.rows.pad;
    const int left = first.column * op_.columns.stride - op_.columns.pad;
    const int bottom = min(top + reach(op_.rows, size.row), op_.rows.input);
    const int right = min(left + reach(op_.columns, size.column), op_.columns.input);
    const int row = max(top, 0), column = max(left, 0);
    const Sweep& sweep = patches_.reading;
    const int from_step = patches_.x.offset(sweep.step), to_step = place(sweep.step);
    const T* x = static_cast<const T*>(op_.x) + image_ * patches_.x.image_stride;
    const Point present{size.plane, bottom - row, right - column};
    sweep.each(op_.channels_last, present, [&](const Point& at, auto exists) {
      const int channel = patches_.multiplier.quotient(first.plane + at.plane);
      const T* from = x + patches_.x.offset({channel, row + at.row, column + at.column});
      Kept* to = reinterpret_cast<Kept*>(shared_memory()) +
                 place({at.plane, at.row + row - top, at.column + column - left});
      T values[Sweep::kSteps];
#pragma unroll
      for (int i = 0; i < Sweep::kSteps; ++i) values[i] = from[exists(i) ? i * from_step : 0];
#pragma unroll
      for (int i = 0; i < Sweep::kSteps; ++i) {
        if (exists(i)) to[i * to_step] = values[i];
      }
    });
  }

  // Writes the outputs from shared memory, where they lie `row_pitch` and `plane_pitch` apart.
  __device__ __forceinline__ void write(int row_pitch, int plane_pitch) const {
    const Sweep& sweep = patches_.writing;
    const int from_step = sweep.step.row * row_pitch + sweep.step.column;
    const int to_step = patches_.y.offset(sweep.step);
    T* y = static_cast<T*>(op_.y) + image_ * patches_.y.image_stride + patches_.y.offset(first);
    sweep.each(op_.channels_last, size, [&](const Point& at, auto exists) {
      const T* from = reinterpret_cast<const T*>(shared_memory()) + at.plane * plane_pitch +
                      at.row * row_pitch + at.column;
      T* to = y + patches_.y.offset(at);
      T values[Sweep::kSteps];
#pragma unroll
      for (int i = 0; i < Sweep::kSteps; ++i) values[i] = from[exists(i) ? i * from_step : 0];
#pragma unroll
      for (int i = 0; i < Sweep::kSteps; ++i) {
        if (exists(i)) to[i * to_step] = values[i];
      }
    });
  }

  Point first, size;  // of the outputs that exist

 private:
  const DepthwiseConv& op_;
  const Patches& patches_;
  int image_;
};

}  // namespace ssmrt::cuda::depthwise
