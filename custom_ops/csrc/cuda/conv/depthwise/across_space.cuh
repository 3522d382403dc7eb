// Any filter in either layout: a tiling across space, in fp32.
//
// A block upcasts its patch's inputs and filters into shared memory. A thread sums eight outputs of
// one row, sliding a window of twelve inputs along each row of the filter, so fp32 arithmetic
// bounds large filters. With a stride of two, even and odd columns are kept apart, and each is then
// a convolution of stride one with every other tap.
#pragma once

#include "cuda/arch/activation.cuh"
#include "cuda/conv/depthwise/patch.cuh"

namespace ssmrt::cuda::depthwise {

inline constexpr int kMostSpaceThreads = 512;

// Shared memory holds inputs as (plane, phase, row, pitch), then filters as (plane, phase, row of
// taps, taps_pitch).
struct SpacePlan {
  Patches patches;
  int phase_shift;  // there are 2^phase_shift phases
  int input_rows;
  int pitch;  // an odd multiple of 4, so that lanes on neighbouring rows share no bank
  int taps_pitch;
  int filters_at;  // in floats
  FastDivmod row_taps, column_taps;
};

// sums[i] += the products of `count` taps with the inputs from line[i] on.
__device__ __forceinline__ void slide(float (&sums)[8], const float* line, const float* taps,
                                      int count) {
  float window[3][4];
  load_floats(line, window[0]);
  load_floats(line + 4, window[1]);
  const auto add = [&](int oldest, int first, int used) {
    float four[4];
    load_floats(line + first + 8, window[(oldest + 2) % 3]);
    load_floats(taps + first, four);
#pragma unroll
    for (int tap = 0; tap < 4; ++tap) {
      if (tap >= used) break;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int at = 4 * oldest + i + tap;
        sums[i] = fmaf(four[tap], window[at / 4 % 3][at % 4], sums[i]);
      }
    }
  };
  int first = 0;
#pragma unroll 1
  for (; first + 12 <= count; first += 12) {
#pragma unroll
    for (int i = 0; i < 3; ++i) add(i, first + 4 * i, 4);
  }
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    if (first + 4 * i >= count) break;
    add(i, first + 4 * i, count - first - 4 * i);
  }
}

template <class T>
__global__ void __launch_bounds__(kMostSpaceThreads, 2)
    depthwise_conv_space(const __grid_constant__ DepthwiseConv op,
                         const __grid_constant__ SpacePlan plan) {
  const Patch<T> patch(op, plan.patches);
  const int shift = plan.phase_shift, odd = shift;
  const int row_taps = plan.row_taps.value(), column_taps = plan.column_taps.value();
  float* inputs = reinterpret_cast<float*>(shared_memory());
  float* filters = inputs + plan.filters_at;
  const auto input_at = [&](const Point& at) {
    const int line = ((at.plane << shift) + (at.column & odd)) * plan.input_rows + at.row;
    return line * plan.pitch + (at.column >> shift);
  };
  const auto filter_at = [&](int plane, int phase, int row) {
    return filters + (((plane << shift) + phase) * row_taps + row) * plan.taps_pitch;
  };

  const float* weight = op.weight + int64_t{patch.first.plane} * row_taps * column_taps;
#pragma unroll 2
  for (int i = threadIdx.x; i < patch.size.plane * row_taps * column_taps; i += blockDim.x) {
    int plane = i;
    const int column = plan.column_taps.divmod(plane), row = plan.row_taps.divmod(plane);
    filter_at(plane, column & odd, row)[column >> shift] = weight[i];
  }
  patch.template read<float>(4 * plan.filters_at, input_at);
  __syncthreads();

  const Box& box = plan.patches.outputs;
  int strip = threadIdx.x;
  const int row = box.rows.divmod(strip), plane = box.planes.divmod(strip), column = 8 * strip;
  const bool has_outputs =
      plane < patch.size.plane && row < patch.size.row && column < patch.size.column;
  float sums[8];
  if (has_outputs) {
    const float bias = patch.bias(plane);
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] = bias;
    for (int phase = 0; phase <= odd; ++phase) {
      const float* line =
          inputs + input_at({plane, row * static_cast<int>(op.rows.stride), phase}) + column;
      const float* taps = filter_at(plane, phase, 0);
      for (int tap_row = 0; tap_row < row_taps; ++tap_row) {
        slide(sums, line, taps, (column_taps + odd - phase) >> shift);
        line += static_cast<int>(op.rows.dilation) * plan.pitch;
        taps += plan.taps_pitch;
      }
    }
    activate(op.activation, sums);
  }

  __syncthreads();
  const int row_pitch = box.columns.value() | 8, plane_pitch = box.rows.value() * row_pitch | 8;
  if (has_outputs) {
    store_floats(reinterpret_cast<T*>(inputs) + plane * plane_pitch + row * row_pitch + column,
                 sums);
  }
  __syncthreads();
  patch.write(row_pitch, plane_pitch);
}

}  // namespace ssmrt::cuda::depthwise
