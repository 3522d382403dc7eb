// GEMMs on quantised weights with mma.sync, for a plain layer or grouped by expert. Both kernels
// take any sizes and type.
#include <algorithm>

#include "cuda/arch/pdl.cuh"
#include "cuda/gemm/kernels.h"
#include "cuda/gemm/qgemm_fragments.cuh"
#include "cuda/runtime/launch.cuh"

namespace ssmrt::cuda {
namespace {

constexpr int kFew = 8, kMaxFewWarps = 16, kTilesInFlight = 4;

// For few rows, where memory is the bound. A block owns one slab and a group of 8 rows. Its warps
// take the tiles in turn, each with several loads in flight, and then add up their sums.
template <class T>
__global__ void __launch_bounds__(32 * kMaxFewWarps)
    qgemm_sm80_few(const __grid_constant__ GroupedGemm gemm, FastDivmod groups, bool in_fours) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
  int number = blockIdx.x;
  pdl_launch_dependents();
  pdl_wait();
  const ExpertGroup group = gemm.group<kFew>(groups.divmod(number));
  const Slab slab(gemm, group.expert, number);
  const T* input = gemm.input<T>(group.first + min(lane / 4, group.count - 1));

  const int blocks = gemm.quantized.blocks;
  float sums[2][4] = {};
  for (int first = warp; first < blocks; first += kTilesInFlight * warps) {
    SlabTile tiles[kTilesInFlight];
    TileInputs<T> inputs[kTilesInFlight];
#pragma unroll
    for (int i = 0; i < kTilesInFlight; ++i)
      tiles[i] = slab.load(min(first + i * warps, blocks - 1));
    const auto load_inputs = [&](bool fours) {
#pragma unroll
      for (int i = 0; i < kTilesInFlight; ++i) {
        const int at = 32 * (first + i * warps) + 4 * (lane % 4);
        inputs[i] = TileInputs<T>::load(input, at, gemm.k, fours);
      }
    };
    in_fours ? load_inputs(true) : load_inputs(false);
#pragma unroll
    for (int i = 0; i < kTilesInFlight; ++i) {
      if (first + i * warps >= blocks) break;
      DequantizedTile<T>(tiles[i], gemm.quantized.bits).accumulate(sums, inputs[i]);
    }
  }

  // Warp 0 finishes the even rows of the group, and warp 1 the odd ones.
  float* shares = reinterpret_cast<float*>(shared_memory()) + 4 * lane;
#pragma unroll
  for (int odd = 0; odd < 2; ++odd) {
    const float share[4] = {sums[0][odd], sums[0][2 + odd], sums[1][odd], sums[1][2 + odd]};
    store_floats(shares + (2 * warp + odd) * 128, share);
  }
  __syncthreads();
  const int row = 2 * (lane % 4) + warp;
  if (warp > 1 || row >= group.count) return;
  float totals[4] = {};
#pragma unroll 4
  for (int other = 0; other < warps; ++other) {
    float share[4];
    load_floats(shares + (2 * other + warp) * 128, share);
#pragma unroll
    for (int i = 0; i < 4; ++i) totals[i] += share[i];
  }
  slab.store<T>(group.first + row, totals);
}

constexpr int kMany = kManyQuantizedRows, kManyWarps = 8, kChunkTiles = 4;

// Shared memory holds a chunk of the group's inputs as (part, tile, row, lane % 4).
template <class T>
using StagedVector = Vector<MmaElement<T>, 8>;
constexpr int kPartVectors = kChunkTiles * kMany * 4;
static_assert(kMany * 4 == 32 * kManyWarps, "a thread stages one vector of each tile");

template <class T>
__device__ __forceinline__ void stage_chunk(StagedVector<T>* staged, const T* input, int first,
                                            int depth, bool in_fours) {
  const auto stage = [&](int i, bool fours) {
    const int at = 32 * (first + i) + 4 * (threadIdx.x % 4);
    const TileInputs<T> inputs = TileInputs<T>::load(input, at, depth, fours);
#pragma unroll
    for (int part = 0; part < inputs.kParts; ++part) {
      staged[part * kPartVectors + i * kMany * 4 + threadIdx.x] = inputs.parts[part];
    }
  };
  if (in_fours) {
#pragma unroll
    for (int i = 0; i < kChunkTiles; ++i) stage(i, true);
  } else {
#pragma unroll 1
    for (int i = 0; i < kChunkTiles; ++i) stage(i, false);
  }
}

// For many rows, where tensor cores are the bound. A block owns eight slabs, one for each warp,
// and a group of 64 rows, whose inputs pass through shared memory. A tile is dequantised once for
// all 64.
template <class T>
__global__ void __launch_bounds__(32 * kManyWarps, 2)
    qgemm_sm80_many(const __grid_constant__ GroupedGemm gemm, FastDivmod across, bool in_fours) {
  const int lane = threadIdx.x % 32, blocks = gemm.quantized.blocks, slabs = gemm.quantized.bands;
  int number = blockIdx.x;
  const int slab_number = across.divmod(number) * kManyWarps + threadIdx.x / 32;
  const ExpertGroup group = gemm.group<kMany>(number);
  if (group.count == 0) return;
  const Slab slab(gemm, group.expert, min(slab_number, slabs - 1));
  const T* input =
      gemm.input<T>(group.first + min(static_cast<int>(threadIdx.x / 4), group.count - 1));
  auto* staged = reinterpret_cast<StagedVector<T>*>(shared_memory());

  float sums[kMany / 8][2][4] = {};
  SlabTile next = slab.load(0);
#pragma unroll 1
  for (int block = 0; block < blocks; ++block) {
    if (block % kChunkTiles == 0) {
      __syncthreads();
      stage_chunk(staged, input, block, gemm.k, in_fours);
      __syncthreads();
    }
    const DequantizedTile<T> tile(next, gemm.quantized.bits);
    next = slab.load(min(block + 1, blocks - 1));
#pragma unroll
    for (int j = 0; j < kMany / 8; ++j) {
      if (j % 2 == 0 && 8 * j >= group.count) break;
      TileInputs<T> inputs;
#pragma unroll
      for (int part = 0; part < inputs.kParts; ++part) {
        inputs.parts[part] =
            staged[part * kPartVectors + block % kChunkTiles * kMany * 4 + 32 * j + lane];
      }
      tile.accumulate(sums[j], inputs);
    }
  }

  // The sums move down one place at a time, so that one copy of the code stores them all.
  if (slab_number >= slabs) return;
#pragma unroll 1
  for (int row = 2 * (lane % 4); row < group.count; row += 8) {
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const float (&own)[2][4] = sums[0];
      if (row + odd >= group.count) break;
      slab.store<T>(group.first + row + odd,
                    {own[0][odd], own[0][2 + odd], own[1][odd], own[1][2 + odd]});
    }
#pragma unroll
    for (int i = 0; i < kMany - 8; ++i)
      sums[i / 8][i / 4 % 2][i % 4] = sums[i / 8 + 1][i / 4 % 2][i % 4];
  }
}

}  // namespace

void run_quantized(GroupedGemm gemm, DType type, bool many, const Context& context) {
  if (gemm.k > 1 << 30) throw InvalidArgument("a GPU takes at most 2^30 inputs of a layer");
  QuantizedMatrix& matrix = gemm.quantized;
  if (!aligned(8, matrix.data)) {  // only a view into another tensor can be
    const int64_t bytes = gemm.experts * matrix.bands * matrix.blocks * matrix.tile_bytes();
    uint8_t* copy = context.scratch<uint8_t>(bytes);
    check(cudaMemcpyAsync(copy, matrix.data, bytes, cudaMemcpyDeviceToDevice, context.stream()),
          "aligning weights");
    matrix.data = copy;
  }
  const bool in_fours = gemm.k % 4 == 0 && rows_aligned(4 * size_of(type), type, gemm.inputs);
  with_type(type, [&](auto element) {
    using T = decltype(element);
    if (many) {
      const FastDivmod across(ceil_div(matrix.bands, kManyWarps));
      launch(qgemm_sm80_many<T>, gemm.max_groups(kMany) * across.value(), 32 * kManyWarps,
             TileInputs<T>::kParts * kPartVectors * 16, context, gemm, across, in_fours);
    } else {
      const FastDivmod groups(gemm.max_groups(kFew));
      const int64_t blocks = groups.value() * matrix.bands;
      const int64_t to_fill = ceil_div(16 * context.device().sm_count, blocks);
      const int64_t warps = std::clamp<int64_t>(
          std::min(to_fill, ceil_div(matrix.blocks, kTilesInFlight)), 2, kMaxFewWarps);
      launch_pdl(qgemm_sm80_few<T>, blocks, 32 * warps, 1024 * warps, context, gemm, groups,
                 in_fours);
    }
  });
}

void run_qgemm_sm80(const QuantizedLinear& op, RowTile tile, const Context& context) {
  if (op.tokens > 1 << 30) throw InvalidArgument("the input is too large for one call: split it");
  GroupedGemm gemm{};
  gemm.m = op.tokens;
  gemm.experts = 1;
  gemm.k = op.inputs;
  gemm.n = op.features;
  gemm.inputs = op.x;
  gemm.quantized = op.weight;
  gemm.bias = op.bias;
  gemm.outputs = op.y;
  run_quantized(gemm, op.type, tile == RowTile::kMany, context);
}

bool many_suits(const Gemm& gemm, const Context& context) {
  const int64_t blocks = ceil_div(gemm.m, kMany) * ceil_div(gemm.quantized.bands, kManyWarps);
  return gemm.m > 2 * kFew && 2 * blocks > context.device().sm_count;
}

}  // namespace ssmrt::cuda
