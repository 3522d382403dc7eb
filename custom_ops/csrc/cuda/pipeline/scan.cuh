// The Mamba-2 and Mamba-3 scan as a pipeline of warpgroups, for Hopper and a state of up to 128.
//
// A block has a multiprocessor to itself, and takes 64 channels of a head in chunks of 64 rows. A
// feeder fills four stages, a carrier takes the state from chunk to chunk, and two writers make the
// outputs, which depend on nothing else and so overlap. They meet only at barriers in shared memory.
//
// Where heads are few, the blocks of a cluster divide a Mamba-2 sequence. A cluster is resident as a
// whole, so its barrier cannot hang however busy the GPU is.
#pragma once

#include "cuda/chunked_scan.cuh"
#include "cuda/overlap.cuh"
#include "cuda/pipeline/carrier.cuh"
#include "cuda/pipeline/feeder.cuh"
#include "cuda/pipeline/writer.cuh"

namespace ssmrt::cuda::pipeline {

inline constexpr int kThreads = (2 + kWriters) * kChunkThreads;
inline constexpr int kMostPieces = 8;  // the largest cluster that every Hopper card can run

// Each warp brings a different line of the parameters into the constant cache. Missing them one after
// the other, behind the first copies, cost a microsecond on an H100.
template <class V>
__device__ __forceinline__ void warm_parameters(const typename V::Op& op, const Plan& plan) {
  const int warp = threadIdx.x / 32;
  const auto word = [](const auto& parameter, int from, int line) {
    const int at = min(from + 64 * line, static_cast<int>(sizeof(parameter)) - 4);
    return reinterpret_cast<const int*>(&parameter)[at / 4];
  };
  const int value = warp < 12 ? word(op, 0, warp) : word(plan, 4 * sizeof(CUtensorMap), warp - 12);
  if (threadIdx.x % 32 == 0) Memory<V>::shared().parameters[warp] = value;
}

template <class V>
__global__ void __launch_bounds__(kThreads, 1)
    scan(const __grid_constant__ typename V::Op op, const __grid_constant__ Plan plan) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  // Registers of a thread. The four warpgroups start with 128, and the feeder gives some away.
  constexpr int kWriting = 152, kCarrying = V::kRotates ? 128 : 152;
  TRACE(-12, 11) // EXP
#ifndef NOWARM // EXP
  warm_parameters<V>(op, plan);
#endif // EXP
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0), warpgroup = warp / 4;
  if (warp == 15 && is_elected()) {
    prefetch_description(plan.x);
    prefetch_description(plan.B);
    prefetch_description(plan.C);
    prefetch_description(plan.y);
  }
  int index = blockIdx.x;
  Memory<V>::shared().init_barriers(warp, plan.pieces.peel(index));
#if PDL // EXP
  if (PDL > 1) let_next_start(); // EXP
  if (op.sequences.offsets) wait_for_previous(); // EXP
#endif // EXP
  TRACE(-10, 0) // EXP
  const Job first = first_job<V>(op, plan);
  TRACE(-10, 1) // EXP
  if (!V::kRotates && plan.pieces.value() > 1) synchronize_cluster<false>();
  __syncthreads();
#if PDL // EXP
  wait_for_previous(); // EXP
#endif // EXP
  TRACE(-10, 2) // EXP
  // ptxas lays these out last to first, and the start of a kernel's code arrives soonest.
  if (warpgroup >= 2) {
    claim_registers<kWriting>();
    Writer<V> writer(op, plan, first.work.head, warpgroup - 2);
    each_job<V>(op, plan, first, [&](const Job& job) { writer.run(job); });
  } else if (warpgroup == 0) {
    if constexpr (kCarrying > 128) claim_registers<kCarrying>();
    Carrier<V> carrier(op, plan);
    each_job<V>(op, plan, first, [&](const Job& job) { carrier.run(job); });
  } else {
    release_registers<4 * 128 - kCarrying - kWriters * kWriting>();
    each_job<V>(op, plan, first, [&](const Job& job) { Feeder<V>(op, plan, job).run(); });
  }
  TRACE(-11, 11) // EXP
#endif
}

template <class Op>
std::optional<Declined> declines(const Op& op, const Context& context) {
  if (!context.device().hopper) return Declined::kArchitecture;
  if (const auto declined = chunked_scan_declines<kSlabs>(op, context)) return declined;
  // A box's corner is 32-bit, and its rows cannot coincide.
  if (op.sequences.tokens > INT32_MAX / 2) return Declined::kTooLarge;
  if (std::min({op.x.stride, op.B.stride, op.C.stride}) <= 0) return Declined::kAlignment;
  return std::nullopt;
}

template <class Op>
int64_t blocks_of_whole_sequences(const Op& op) {
  return segment(op.sequences, 1, 1).expected * op.heads * ceil_div(op.head_dim, kTileSide);
}

// With nothing beside it on its multiprocessor, a pipeline's filling and draining are not hidden.
template <class Op>
bool suits(const Op& op, const Context& context) {
  return op.sequences.max_length << rank_shift_of(op) >= 4 * kChunkRows ||
         blocks_of_whole_sequences(op) <= context.device().multiprocessors;
}

inline int pieces_to_fill(const SsdScan& op, const Context& context) {
  constexpr int64_t kFewestChunks = 3;  // in a piece, to make up for its record
  const int64_t pieces = std::min(context.device().multiprocessors / blocks_of_whole_sequences(op),
                                  op.sequences.max_length / (kFewestChunks * kChunkRows));
  return std::clamp<int64_t>(pieces, 1, kMostPieces);
}

inline bool splitting_suits(const SsdScan& op, const Context& context) {
  return pieces_to_fill(op, context) >= 2;
}

// Launches clusters of up to plan.pieces blocks: the largest of which `clusters` are resident.
template <class V>
void launch_clusters(const typename V::Op& op, Plan plan, int clusters, const Context& context) {
  allow_shared_memory(scan<V>, sizeof(Memory<V>), context);
  cudaLaunchAttribute size = {cudaLaunchAttributeClusterDimension};
  cudaLaunchConfig_t config = {{}, kThreads, sizeof(Memory<V>), context.stream(), &size, 1};
  for (unsigned pieces = plan.pieces.value();; --pieces) {
    size.val.clusterDim = {pieces, 1, 1};
    config.gridDim = clusters * pieces;
    int resident = 0;
    check(cudaOccupancyMaxActiveClusters(&resident, scan<V>, &config), "sizing clusters");
    if (resident >= clusters || pieces == 1) break;
  }
  plan.records = context.scratch<StateRecord<kSlabs>>(config.gridDim.x);
  plan.pieces = Divisor(size.val.clusterDim.x);
#if PDL // EXP
  cudaLaunchAttribute both[2] = {size, {cudaLaunchAttributeProgrammaticStreamSerialization}}; // EXP
  both[1].val.programmaticStreamSerializationAllowed = 1; config.attrs = both; config.numAttrs = 2; // EXP
#endif // EXP
#ifdef TRACING // EXP
  static int once = printf("cluster %d\n", size.val.clusterDim.x); // EXP
#endif // EXP
  check(cudaLaunchKernelEx(&config, scan<V>, op, plan), "launching a kernel");
}

// Scans the sequences of kShortestChunked tokens or more.
template <int kRankShift, class Op>
void run(const Op& op, int pieces, const Context& context) {
  const auto channels = [&](const Rows& rows, int box_rows) {
    return describe_boxes({rows, op.sequences.tokens, 1, op.heads, op.head_dim}, box_rows >> kRankShift, 1);
  };
  const auto projection = [&](const Rows& rows, int box_rows) {
    return describe_boxes({rows, op.sequences.tokens, rank_of(op), op.groups, op.d_state},
                          box_rows >> kRankShift, 1 << kRankShift);
  };
  const Segmentation sequences = segment(op.sequences, 1, 1);
  const int64_t slices = ceil_div(op.head_dim, kTileSide), width = op.heads * slices;
  const int in_grid = std::min(sequences.expected, INT32_MAX / width);
  const Plan plan = {channels(op.x, kChunkRows), projection(op.B, kChunkRows),
                     projection(op.C, kWarpRows), channels({op.y, op.heads * op.head_dim}, kWarpRows),
                     sequences, Divisor(pieces), Divisor(slices), Divisor(op.heads), Divisor(op.heads / op.groups), in_grid, nullptr};
  with_16_bit_type(op.type, [&](auto type) {
    using V = Variant<Op, decltype(type), kRankShift>;
    if (pieces > 1) return launch_clusters<V>(op, plan, in_grid * width, context);
    launch(scan<V>, in_grid * width, kThreads, sizeof(Memory<V>), context, op, plan);
  });
}

}  // namespace ssmrt::cuda::pipeline
