// Wide 16-bit filters of stride one, in either layout, on tensor cores.
//
// Convolving rows with one row of a filter is multiplying them by a banded matrix whose entry
// (u, x) is tap u - x. A warp sums 16 x 64 outputs of one plane that way. The band has only a few
// different 8 x 8 blocks, one register each, read from a table of neighbouring taps. The taps are
// rounded to the activations' type, and the band's zeros spread a NaN or an infinity up to 23
// columns further than the filter does.
#pragma once

#include "cuda/arch/activation.cuh"
#include "cuda/conv/depthwise/patch.cuh"

namespace ssmrt::cuda::depthwise {

inline constexpr int kMostBandedThreads = 512;

// kSteps MMAs with K = 16 cover the band over eight output columns.
template <int kSteps>
struct Band {
  static constexpr int kMostTaps = 16 * kSteps - 15;
  static constexpr int kBlocks = 2 * kSteps - 1;
  static constexpr int kPitch = 64 + 16 * (kSteps - 1) + 8;  // keeps ldmatrix free of conflicts
  static constexpr int kTablePitch = 8 * kBlocks + 8;        // entry i holds taps i - 8 and i - 7
};

// Shared memory holds inputs as (plane, row, kPitch), then tables as (plane, row of taps, entry).
struct BandedPlan {
  Patches patches;
  int plane_pitch;
  int tables_at;  // in bytes
};

// A thread fills eight entries at a time.
template <class T, int kSteps>
__device__ __forceinline__ void tabulate_taps(uint32_t* tables, const float* weight, int rows,
                                              int taps) {
  constexpr int kRuns = Band<kSteps>::kTablePitch / 8;
  for (int run = threadIdx.x; run < rows * kRuns; run += blockDim.x) {
    const int first = 8 * (run % kRuns) - 8;
    const float* from = weight + run / kRuns * taps + first;
    float nine[9];
#pragma unroll
    for (int i = 0; i < 9; ++i) nine[i] = first + i >= 0 && first + i < taps ? from[i] : 0.0f;
    Vector<T, 16> entries;
#pragma unroll
    for (int i = 0; i < 8; ++i) entries.words[i] = pack<T>(nine[i], nine[i + 1]);
    entries.store(tables + 8 * run);
  }
}

// Adds the products with one row of the filter, for the first `strips` runs of eight columns.
// `line` and `table` are this lane's addresses.
template <class T, int kSteps>
__device__ __forceinline__ void add_tap_row(float (&sums)[8][4], uint32_t line,
                                            const uint32_t* table, int strips) {
  uint32_t band[2 * kSteps + 1] = {};  // with a block of zeros at each end
#pragma unroll
  for (int block = 0; block < Band<kSteps>::kBlocks; ++block) band[block + 1] = table[8 * block];
#pragma unroll
  for (int span = 0; span < 3 + kSteps; ++span) {
    if (2 * (span - kSteps + 1) >= strips) break;
    uint32_t inputs[4];  // 16 rows of the 16 columns from 16 span
    ldmatrix(inputs, line + 32 * span);
#pragma unroll
    for (int strip = 0; strip < 8; ++strip) {
      const int block = 2 * span - strip + 1;
      if (block >= 0 && block < 2 * kSteps && (strip < 7 || strips > 7)) {
        mma<T>(sums[strip], inputs, band[block], band[block + 1]);
      }
    }
  }
}

template <class T, int kSteps>
__global__ void __launch_bounds__(kMostBandedThreads, 2)
    depthwise_conv_banded(const __grid_constant__ DepthwiseConv op,
                          const __grid_constant__ BandedPlan plan) {
  constexpr int kPitch = Band<kSteps>::kPitch, kTablePitch = Band<kSteps>::kTablePitch;
  const Patch<T> patch(op, plan.patches);
  const int row_taps = op.rows.taps, column_taps = op.columns.taps;
  T* inputs = reinterpret_cast<T*>(shared_memory());
  auto* tables = reinterpret_cast<uint32_t*>(shared_memory() + plan.tables_at);
  tabulate_taps<T, kSteps>(tables, op.weight + int64_t{patch.first.plane} * row_taps * column_taps,
                           patch.size.plane * row_taps, column_taps);
  patch.template read<T>(plan.tables_at, [&](const Point& at) {
    return at.plane * plan.plane_pitch + at.row * kPitch + at.column;
  });
  __syncthreads();

  const int lane = threadIdx.x % 32;
  int slab = threadIdx.x / 32;
  const int plane = plan.patches.outputs.planes.divmod(slab);
  T* own = inputs + plane * plan.plane_pitch + 16 * slab * kPitch;
  float sums[8][4] = {};
  if (plane < patch.size.plane && 16 * slab < patch.size.row) {
    const uint32_t line = shared_address(own + lane % 16 * kPitch + lane / 16 * 8);
    const uint32_t* table = tables + plane * row_taps * kTablePitch + 8 + lane % 4 * 2 - lane / 4;
    const int strips = (patch.size.column + 7) / 8, step = op.rows.dilation * kPitch * sizeof(T);
#pragma unroll 1
    for (int row = 0; row < row_taps; ++row) {
      add_tap_row<T, kSteps>(sums, line + row * step, table + row * kTablePitch, strips);
    }
  }

  float results[32];
  const float bias = patch.bias(plane);
#pragma unroll
  for (int i = 0; i < 32; ++i) results[i] = sums[i / 4][i % 4] + bias;
  activate(op.activation, results);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 32; i += 2) {
    T* pair = own + (lane / 4 + i / 2 % 2 * 8) * kPitch + i / 4 * 8 + lane % 4 * 2;
    *reinterpret_cast<uint32_t*>(pair) = pack<T>(results[i], results[i + 1]);
  }
  __syncthreads();
  patch.write(kPitch, plan.plane_pitch);
}

}  // namespace ssmrt::cuda::depthwise
