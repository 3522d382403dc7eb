// Where a convolution's output pixels lie, when they are counted as the rows of a GEMM.
#pragma once

#include "cuda/arch/fast_divmod.cuh"
#include "cuda/module/conv/candidates.h"

namespace ssmrt::cuda::conv {

struct Pixel {
  int image, row, column;
};

struct PixelGrid {
  FastDivmod columns, rows;
  int count;

  explicit PixelGrid(const Conv& conv)
      : columns(conv.filter.columns.output),
        rows(conv.filter.rows.output),
        count(narrow(pixels_of(conv))) {}

  __device__ __forceinline__ Pixel operator[](int index) const {
    const int column = columns.divmod(index), row = rows.divmod(index);
    return {index, row, column};
  }
};

// y or the residual.
struct OutputRows {
  void* data;
  int64_t image_stride, row_stride, column_stride;
  bool is_flat;  // the column stride holds across rows and images

  OutputRows(const Conv& conv, const Strided& tensor)
      : data(tensor.data), image_stride(tensor.strides[0]), row_stride(tensor.strides[1]) {
    const std::optional<int64_t> stride = output_stride(conv, tensor);
    column_stride = stride.value_or(tensor.strides[2]);
    is_flat = stride.has_value();
  }

  template <class T>
  __device__ __forceinline__ T* at(const PixelGrid& pixels, int index) const {
    if (is_flat) return static_cast<T*>(data) + index * column_stride;
    const Pixel pixel = pixels[index];
    return static_cast<T*>(data) + pixel.image * image_stride + pixel.row * row_stride +
           pixel.column * column_stride;
  }
};

// A Window in 32 bits.
struct Axis {
  int input, stride, dilation, pad;

  explicit Axis(const Window& window)
      : input(narrow(window.input)),
        stride(narrow(window.stride)),
        dilation(narrow(window.dilation)),
        pad(window.pad) {
    narrow((window.output - 1) * window.stride + window.taps * window.dilation +
           std::abs(window.pad));
  }

  __device__ __forceinline__ int first(int output) const { return output * stride - pad; }
  __device__ __forceinline__ bool holds(int at) const {
    return static_cast<unsigned>(at) < static_cast<unsigned>(input);
  }
};

}  // namespace ssmrt::cuda::conv
