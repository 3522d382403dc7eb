// The states at the chunks' borders, and their gradients, on tensor cores.
//
// A warpgroup keeps 64 channels by 128 elements in fp32 registers, and leaves them at each chunk in
// the activations' type. The next chunk's copies are in flight meanwhile. Memory bounds it.
#pragma once

#include "cuda/scan/backward/ssd_plan.cuh"
#include "cuda/scan/backward/tile_moves.cuh"

namespace ssmrt::cuda::backward::tensor_cores {

inline constexpr int kSlabs = 2, kPassWidth = kSlabs * kSide;

struct SweepMemory {
  char rows[2][kTileBytes], projections[2][kSlabs][kTileBytes], staging[kTileBytes];
  float factors[2][kSide], last_decays[2][4];
};

template <class T>
__device__ __forceinline__ void copy_chunk(const Sweep& sweep, int64_t passed, SweepMemory& at) {
  const int stage = passed % 2, tokens = sweep.tokens(passed), thread = threadIdx.x;
  const int64_t token = sweep.token(passed);
  copy_tile(at.rows[stage], sweep.rows.row<T>(token) + sweep.row_column, sweep.rows.stride, tokens,
            sweep.channels);
  const T* projections = sweep.projections.row<T>(token) + sweep.projection_column;
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    if (slab * kSide >= sweep.elements) break;
    copy_tile(at.projections[stage][slab], projections + slab * kSide, sweep.projections.stride,
              tokens, sweep.elements - slab * kSide);
  }
  if (thread < kSide / 4) {
    cp_async(shared_address(&at.factors[stage][4 * thread]), sweep.factors(passed) + 4 * thread);
  } else if (thread == kSide / 4) {
    cp_async(shared_address(at.last_decays[stage]), &sweep.decays(passed).since_start[kSide - 4]);
  }
  cp_async_commit();
}

template <class T>
__global__ void __launch_bounds__(kWarpgroup, 3)
    ssd_bwd_state_passing(const __grid_constant__ Backward<SsdScan> op,
                          const __grid_constant__ SsdPlan plan) {
  using Mma = TileMma<T, false>;  // wgmma gained 2% on an H100
  SweepMemory& at = *reinterpret_cast<SweepMemory*>(shared_memory());
  const Sweep sweep(op, plan, kPassWidth);
  if (sweep.chunks > 0) copy_chunk<T>(sweep, 0, at);

  Accumulator state[kSlabs] = {};
  // Calls visit(pair, its offset in a state) for each pair of elements that exists.
  const auto each_stored = [&](auto visit) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      each_pair([&](int j, int half) {
        const int element = slab * kSide + held_column(j);
        if (held_row(half) >= sweep.channels || element >= sweep.elements) return;
        visit(&state[slab].at[j][2 * half], held_row(half) * op.scan.d_state + element);
      });
    }
  };
  if (const float* start = sweep.start()) {
    each_stored([&](float* pair, int64_t i) { pair[0] = start[i], pair[1] = start[i + 1]; });
  }

  for (int64_t passed = 0; passed < sweep.chunks; ++passed) {
    const int stage = passed % 2;
    cp_async_wait();
    __syncthreads();
    if (passed + 1 < sweep.chunks) copy_chunk<T>(sweep, passed + 1, at);

    FragmentA weighted = columns_of(at.rows[stage]);
    each_pair([&](int j, int half) {
      const float2 factors = *reinterpret_cast<float2*>(&at.factors[stage][held_column(j)]);
      const float2 plain = unpack<T>(pair_of(weighted, j, half));
      pair_of(weighted, j, half) = pack<T>(plain.x * factors.x, plain.y * factors.y);
    });
    const float decay = at.last_decays[stage][3];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      if (slab * kSide >= sweep.elements) break;
      write_rows<Mma>(state[slab], at.staging, sweep.boundary<T>(passed) + slab * kSide,
                      op.scan.d_state, sweep.channels, sweep.elements - slab * kSide, false);
      each_pair([&](int j, int half) {
        state[slab].at[j][2 * half] *= decay;
        state[slab].at[j][2 * half + 1] *= decay;
      });
      gemm<Mma, OperandB::kPlain>(state[slab], weighted, at.projections[stage][slab], true);
    }
  }
  if (!sweep.backward) return;
  if (sweep.is_fresh()) state[0] = state[1] = {};
  float* end = sweep.end();
  each_stored([&](const float* pair, int64_t i) { end[i] = pair[0], end[i + 1] = pair[1]; });
}

}  // namespace ssmrt::cuda::backward::tensor_cores
