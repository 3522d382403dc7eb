// Copies a convolution's input into the form that the dense kernels read (im2col, for a stem). A
// thread owns one vector of 16 bytes, for which it works out the channels and taps once, in several
// pixels.
#include "cuda/arch/pdl.cuh"
#include "cuda/module/access.cuh"
#include "cuda/module/conv/pixels.cuh"
#include "cuda/module/mma_step.cuh"

namespace ssmrt::cuda::conv {
namespace {

constexpr int kThreads = 256;

struct Params {
  PixelGrid pixels;
  Axis rows, columns;
  FastDivmod column_taps, row_taps, vectors, group_vectors;
  int inputs;  // of a group
  int slots;   // pixels that are copied at once
  Strided x, scale;
  void* copy;
};

template <class T>
__global__ void __launch_bounds__(kThreads) unfold_input(const __grid_constant__ Params params) {
  constexpr int kCount = kPerVector<T>;
  pdl_launch_dependents();
  const Strided& x = params.x;
  int slot = blockIdx.x * kThreads + threadIdx.x;
  const int vector = params.vectors.divmod(slot);
  int group = vector, down[kCount], across[kCount];
  const int first = params.group_vectors.divmod(group) * kCount;
  int64_t offsets[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    int channel = first + i;
    across[i] = params.column_taps.divmod(channel) * params.columns.dilation;
    down[i] = params.row_taps.divmod(channel) * params.rows.dilation;
    offsets[i] = down[i] * x.strides[1] + across[i] * x.strides[2] +
                 (group * params.inputs + channel) * x.strides[3];
    if (channel >= params.inputs) down[i] = INT32_MIN / 2;  // which reads as padding
  }
  pdl_wait();
  if (slot >= params.slots) return;
#pragma unroll 1
  for (int64_t index = slot; index < params.pixels.count; index += params.slots) {
    const Pixel pixel = params.pixels[index];
    const int top = params.rows.first(pixel.row), left = params.columns.first(pixel.column);
    const int64_t corner = pixel.image * x.strides[0] + top * x.strides[1] + left * x.strides[2];
    const auto is_present = [&](int i) {
      return params.rows.holds(top + down[i]) && params.columns.holds(left + across[i]);
    };
    float values[kCount];
    with_type(x.type, [&](auto zero) {
      const auto* from = static_cast<const decltype(zero)*>(x.data) + corner;
      decltype(zero) stored[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) stored[i] = is_present(i) ? from[offsets[i]] : zero;
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = to_float(stored[i]);
    });
    if (const Strided& scale = params.scale; scale.data) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int channel = group * params.inputs +
                            params.row_taps.quotient(params.column_taps.quotient(first + i));
        float factor[1] = {};
        if (is_present(i)) {
          read(scale, pixel.image * scale.strides[0] + channel * scale.strides[1], factor);
        }
        values[i] *= factor[0];
      }
    }
    store_floats(static_cast<T*>(params.copy) + (index * params.vectors.value() + vector) * kCount,
                 values);
  }
}

Window one_tap(int64_t size) { return {size, size}; }

}  // namespace

Conv unfold(const Conv& conv, const Context& context) {
  const Filter& filter = conv.filter;
  const bool is_stem = packing_of(filter) == Packing::kUnfolded;
  Conv copying = conv, result = conv;
  if (is_stem) {
    result.filter.rows = one_tap(filter.rows.output);
    result.filter.columns = one_tap(filter.columns.output);
  } else {
    copying.filter.rows = one_tap(filter.rows.input);
    copying.filter.columns = one_tap(filter.columns.input);
  }
  const Window &rows = copying.filter.rows, &columns = copying.filter.columns;
  const int64_t size = size_of(filter.type), pixels = pixels_of(copying);
  const int64_t width = filter.groups * packed_inputs(filter), vectors = width * size / 16;
  result.filter.inputs = width;
  result.input_scale = {};
  result.x = {context.scratch<char>(pixels * width * size),
              filter.type,
              {rows.output * columns.output * width, columns.output * width, width, 1}};
  const int slots = std::min(pixels, ceil_div(2048 * context.device().sm_count, vectors));
  const Params params{PixelGrid(copying),
                      Axis(rows),
                      Axis(columns),
                      FastDivmod(columns.taps),
                      FastDivmod(rows.taps),
                      FastDivmod(vectors),
                      FastDivmod(vectors / filter.groups),
                      narrow(filter.inputs / filter.groups),
                      slots,
                      conv.x,
                      conv.input_scale,
                      result.x.data};
  with_type(filter.type, [&](auto t) {
    launch_pdl(unfold_input<decltype(t)>, ceil_div(slots * vectors, kThreads), kThreads, 0, context,
               params);
  });
  return result;
}

}  // namespace ssmrt::cuda::conv
