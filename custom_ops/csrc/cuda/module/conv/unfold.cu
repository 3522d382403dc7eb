// Copies a convolution's input into the form that the dense kernels read (im2col, for a stem). A
// thread owns one vector of 16 bytes, for which it works out the channels and taps once, in several
// pixels. It reads Words: single elements, or as many taps as lie side by side in a patch.
#include "cuda/arch/pdl.cuh"
#include "cuda/module/conv/pixels.cuh"

namespace ssmrt::cuda::conv {
namespace {

constexpr int kThreads = 256, kResident = 3;

// Columns and strides count Words.
struct Params {
  PixelGrid pixels;
  Axis rows, columns;
  FastDivmod column_taps, row_taps, vectors, group_vectors;
  int inputs;  // of a group
  int slots;   // pixels that are copied at once
  Strided x;
  uint4* copy;
};

template <class Word>
__global__ void __launch_bounds__(kThreads, kResident)
    unfold_input(const __grid_constant__ Params params) {
  constexpr int kCount = 16 / sizeof(Word), kAhead = kCount > 2 ? 2 : 4;
  pdl_launch_dependents();
  const int64_t* strides = params.x.strides;
  int slot = blockIdx.x * kThreads + threadIdx.x;
  const int vector = params.vectors.divmod(slot);
  int group = vector, down[kCount], across[kCount];
  const int first = params.group_vectors.divmod(group) * kCount;
  const Word* taps[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    int channel = first + i;
    across[i] = params.column_taps.divmod(channel) * params.columns.dilation;
    down[i] = params.row_taps.divmod(channel) * params.rows.dilation;
    taps[i] = static_cast<const Word*>(params.x.data) + down[i] * strides[1] +
              across[i] * strides[2] + (group * params.inputs + channel) * strides[3];
    if (channel >= params.inputs) down[i] = INT32_MIN / 2;  // which reads as padding
  }
  pdl_wait();
  if (slot >= params.slots) return;
#pragma unroll 1
  for (int64_t start = slot; start < params.pixels.count; start += kAhead * params.slots) {
    union {
      Word words[kCount];
      uint4 whole;
    } loaded[kAhead];
#pragma unroll
    for (int j = 0; j < kAhead; ++j) {
      const Pixel pixel =
          params.pixels[min(start + j * params.slots, params.pixels.count - int64_t{1})];
      const int top = params.rows.first(pixel.row), left = params.columns.first(pixel.column);
      const int64_t corner = pixel.image * strides[0] + top * strides[1] + left * strides[2];
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const bool is_inside =
            params.rows.holds(top + down[i]) && params.columns.holds(left + across[i]);
        loaded[j].words[i] = is_inside ? taps[i][corner] : Word{};
      }
    }
#pragma unroll
    for (int j = 0; j < kAhead; ++j) {
      const int64_t index = start + j * params.slots;
      if (index < params.pixels.count)
        params.copy[index * params.vectors.value() + vector] = loaded[j].whole;
    }
  }
}

Window one_tap(int64_t size) { return {size, size}; }

// Makes an element of x two neighbouring columns, if every window has both or neither.
bool join_columns(Strided& x, Window& columns, int64_t bytes) {
  const int64_t all = x.strides[0] | x.strides[1] | x.strides[3] | columns.input | columns.taps |
                      columns.stride | columns.pad;
  if (bytes == 16 || all % 2 || x.strides[2] != 1 || columns.dilation != 1 ||
      !aligned(2 * bytes, x.data)) {
    return false;
  }
  for (int64_t* count : {&x.strides[0], &x.strides[1], &x.strides[3], &columns.input, &columns.taps,
                         &columns.stride, &columns.pad}) {
    *count /= 2;
  }
  return true;
}

}  // namespace

Conv unfold(const Conv& conv, const Context& context) {
  const Filter& filter = conv.filter;
  Conv copying = conv, result = conv;
  Window &rows = copying.filter.rows, &columns = copying.filter.columns;
  if (packing_of(filter) == Packing::kUnfolded) {
    result.filter.rows = one_tap(rows.output);
    result.filter.columns = one_tap(columns.output);
  } else {
    rows = one_tap(rows.input);
    columns = one_tap(columns.input);
  }
  const int64_t size = size_of(filter.type), pixels = pixels_of(copying);
  const int64_t width = filter.groups * packed_inputs(filter), vectors = width * size / 16;
  result.filter.inputs = width;
  result.x = {context.scratch<char>(pixels * width * size),
              filter.type,
              {rows.output * columns.output * width, columns.output * width, width, 1}};
  int64_t bytes = size;
  while (join_columns(copying.x, columns, bytes)) bytes *= 2;
  const int slots =
      std::clamp<int64_t>(kThreads * kResident * context.device().sm_count / vectors, 1, pixels);
  const Params params{PixelGrid(copying),
                      Axis(rows),
                      Axis(columns),
                      FastDivmod(columns.taps),
                      FastDivmod(rows.taps),
                      FastDivmod(vectors),
                      FastDivmod(vectors / filter.groups),
                      narrow(filter.inputs / filter.groups),
                      slots,
                      copying.x,
                      static_cast<uint4*>(result.x.data)};
  launch_pdl(bytes == 2   ? unfold_input<uint16_t>
             : bytes == 4 ? unfold_input<uint32_t>
             : bytes == 8 ? unfold_input<uint64_t>
                          : unfold_input<uint4>,
             ceil_div(slots * vectors, kThreads), kThreads, 0, context, params);
  return result;
}

}  // namespace ssmrt::cuda::conv
