// The Mamba-2 and Mamba-3 scan as a pipeline of warpgroups, for Hopper and a state of up to 128.
//
// A block has a multiprocessor to itself, and takes 64 channels of a head in chunks of 64 rows. A
// feeder fills four stages, a carrier takes the state from chunk to chunk, and two writers make the
// outputs, which depend on nothing else and so overlap. The traffic of shared memory bounds
// Mamba-2, and the feeder's angles and weights bound Mamba-3.
//
// Where heads are few, the blocks of a cluster divide a Mamba-2 sequence. A cluster is resident as
// a whole, so its blocks can wait for each other however busy the GPU is.
#pragma once

#include "cuda/arch/pdl.cuh"
#include "cuda/scan/chunked_sm80/scan.cuh"
#include "cuda/scan/pipelined_sm90/output_consumer.cuh"
#include "cuda/scan/pipelined_sm90/producer.cuh"
#include "cuda/scan/pipelined_sm90/state_consumer.cuh"

namespace ssmrt::cuda::pipeline {

inline constexpr int kThreads = (2 + kWriters) * kChunkThreads;
inline constexpr int kMostPieces = 8;  // the largest cluster that every Hopper card can run

template <class V>
__global__ void __launch_bounds__(kThreads, 1)
    scan(const __grid_constant__ typename V::Op op, const __grid_constant__ Plan plan) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  // Registers of a thread. The four warpgroups start with 128, and the feeder gives some away.
  constexpr int kWriting = 152, kCarrying = V::kRotates ? 128 : 152;
  const int warp = __shfl_sync(kFullMask, threadIdx.x / 32, 0), warpgroup = warp / 4;
  if (warp == 15 && elect_one()) {
    prefetch_tensor_map(plan.x);
    prefetch_tensor_map(plan.B);
    prefetch_tensor_map(plan.C);
    prefetch_tensor_map(plan.y);
  }
  int index = blockIdx.x;
  Memory<V>::shared().init_barriers(warp, plan.pieces.divmod(index));
  const Job first = first_job<V>(op, plan);
  pdl_wait();
  Feeder<V>::prime(plan, first, warp);
  pdl_launch_dependents();
  if (!V::kRotates && plan.pieces.value() > 1) cluster_sync<false>();
  __syncthreads();
  // ptxas lays these out last to first, and the start of a kernel's code arrives soonest.
  if (warpgroup >= 2) {
    setmaxnreg_inc<kWriting>();
    Writer<V> writer(op, plan, first.work.head, warpgroup - 2);
    each_job<V>(op, plan, first, [&](const Job& job) { writer.run(job); });
  } else if (warpgroup == 0) {
    if constexpr (kCarrying > 128) setmaxnreg_inc<kCarrying>();
    Carrier<V> carrier(op, plan);
    each_job<V>(op, plan, first, [&](const Job& job) { carrier.run(job); });
  } else {
    setmaxnreg_dec<4 * 128 - kCarrying - kWriters * kWriting>();
    each_job<V>(op, plan, first, [&](const Job& job) { Feeder<V>(op, plan, job).run(); });
  }
#endif
}

template <class Op>
std::optional<Declined> declines(const Op& op, const Context& context) {
  if (!context.device().hopper) return Declined::kArchitecture;
  if (const auto declined = chunked_scan_declines<kSlabs>(op, context)) return declined;
  if (op.sequences.tokens > INT32_MAX / 2) return Declined::kTooLarge;  // for a box's corner
  return std::nullopt;
}

template <class Op>
int64_t blocks_of_whole_sequences(const Op& op) {
  return segment(op.sequences, 1, 1).expected * op.heads * ceil_div(op.head_dim, kTileSide);
}

// With nothing beside it on its multiprocessor, a pipeline's filling and draining are not hidden.
// The four chunks are a guess.
template <class Op>
bool suits(const Op& op, const Context& context) {
  return op.sequences.max_length << rank_shift_of(op) >= 4 * kChunkRows ||
         blocks_of_whole_sequences(op) <= context.device().sm_count;
}

inline int pieces_to_fill(const SsdScan& op, const Context& context) {
  constexpr int64_t kFewestChunks = 3;  // in a piece, to make up for its record
  const int64_t pieces = std::min(context.device().sm_count / blocks_of_whole_sequences(op),
                                  op.sequences.max_length / (kFewestChunks * kChunkRows));
  return std::clamp<int64_t>(pieces, 1, kMostPieces);
}

inline bool splitting_suits(const SsdScan& op, const Context& context) {
  return pieces_to_fill(op, context) >= 2;
}

// Of up to `pieces` blocks, the largest cluster of which `clusters` are resident.
template <class V>
int cluster_size(int pieces, int clusters, const Context& context) {
  const auto resident = [&] {
    allow_shared_memory(scan<V>, sizeof(Memory<V>), context);
    cudaLaunchAttribute size = {cudaLaunchAttributeClusterDimension};
    size.val.clusterDim = {static_cast<unsigned>(pieces), 1, 1};
    const cudaLaunchConfig_t config = {size.val.clusterDim.x, kThreads, sizeof(Memory<V>),
                                       context.stream(),      &size,    1};
    int count = 0;
    check(cudaOccupancyMaxActiveClusters(&count, scan<V>, &config), "sizing clusters");
    return count;
  };
  while (pieces > 1 && context.remembered(scan<V>, pieces, resident) < clusters) --pieces;
  return pieces;
}

// Scans the sequences of kShortestChunked tokens or more.
template <int kRankShift, class Op>
void run(const Op& op, int pieces, const Context& context, DType stored = DType::kFloat32) {
  const auto channels = [&](const Rows& rows, int box_rows) {
    return make_tensor_map({rows, op.sequences.tokens, 1, op.heads, op.head_dim},
                           box_rows >> kRankShift, 1);
  };
  const auto projection = [&](const Rows& rows, int box_rows) {
    return make_tensor_map({rows, op.sequences.tokens, rank_of(op), op.groups, op.d_state},
                           box_rows >> kRankShift, 1 << kRankShift);
  };
  const Segmentation sequences = segment(op.sequences, 1, 1);
  const int64_t slices = ceil_div(op.head_dim, kTileSide), width = op.heads * slices;
  const int in_grid = std::min(sequences.expected, INT32_MAX / width);
  Plan plan = {channels(op.x, kChunkRows),
               projection(op.B, kChunkRows),
               projection(op.C, kWarpRows),
               channels({op.y, op.heads * op.head_dim}, kWarpRows),
               sequences,
               FastDivmod(),
               FastDivmod(slices),
               FastDivmod(op.heads),
               FastDivmod(op.heads / op.groups),
               in_grid,
               stored,
               nullptr};
  with_16_bit_type(op.type, [&](auto type) {
    using V = Variant<Op, decltype(type), kRankShift>;
    const int size = cluster_size<V>(pieces, in_grid * width, context);
    const int blocks = in_grid * width * size;
    plan.pieces = FastDivmod(size);
    if (size > 1) plan.records = context.scratch<StateRecord<kSlabs>>(blocks);
    launch_pdl_clusters(scan<V>, blocks, size > 1 ? size : 0, kThreads, sizeof(Memory<V>), context,
                        op, plan);
  });
}

}  // namespace ssmrt::cuda::pipeline
