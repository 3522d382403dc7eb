// The warp-specialised scan for Hopper, in fp16 or bf16.
//
// A block has an SM to itself, and takes 64 channels of a head in chunks of 64 rows. It has four
// warpgroups. The producer fills four stages by TMA. The state consumer carries the state from
// chunk to chunk in registers. Two output consumers compute y for alternate chunks, at the same
// time. Shared memory traffic bounds Mamba-2, and the producer's angles and weights bound Mamba-3.
//
// When heads are few, the blocks of a cluster split a Mamba-2 sequence. A cluster is resident as a
// whole, so its blocks can wait for each other however busy the GPU is.
//
// A block holds 128 of d_state. A Mamba-2 state of up to 256 takes two blocks of a cluster, which
// scan their halves independently and add up their outputs.
#pragma once

#include "cuda/arch/pdl.cuh"
#include "cuda/scan/chunked_sm80/scan.cuh"
#include "cuda/scan/pipelined_sm90/output_consumer.cuh"
#include "cuda/scan/pipelined_sm90/producer.cuh"
#include "cuda/scan/pipelined_sm90/state_consumer.cuh"

namespace ssmrt::cuda::pipelined {

inline constexpr int kThreads = (2 + kConsumers) * kChunkThreads;
inline constexpr int kMostSplits = 8;  // the largest cluster that every Hopper card can run

template <class V>
__global__ void __launch_bounds__(kThreads, 1)
    pipelined_scan(const __grid_constant__ typename V::Op op, const __grid_constant__ Plan plan) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  // Every thread starts with 128 registers, and the producer gives some to the consumers.
  constexpr int kOutputRegisters = 152, kStateRegisters = V::kRotary ? 128 : 152;
  const int warp = __shfl_sync(kFullMask, threadIdx.x / 32, 0), warpgroup = warp / 4;
  if (warp == 15 && elect_one()) {
    prefetch_tensor_map(plan.x);
    prefetch_tensor_map(plan.B);
    prefetch_tensor_map(plan.C);
    prefetch_tensor_map(plan.y);
  }
  int index = blockIdx.x;
  Memory<V>::shared().init_barriers(warp, plan.splits.divmod(index));
  const Job first = first_job<V>(op, plan);
  pdl_wait();
  Producer<V>::start_first_loads(plan, first, warp);
  pdl_launch_dependents();
  if (V::kSplits && plan.splits.value() * plan.halves.value() > 1) cluster_sync<false>();
  __syncthreads();
  // The producer is last because ptxas lays the branches out in reverse, and the start of a kernel
  // reaches the instruction cache first.
  if (warpgroup >= 2) {
    setmaxnreg_inc<kOutputRegisters>();
    OutputConsumer<V> consumer(op, plan, first, warpgroup - 2);
    each_job<V>(op, plan, first, [&](const Job& job) { consumer.run(job); });
  } else if (warpgroup == 0) {
    if constexpr (kStateRegisters > 128) setmaxnreg_inc<kStateRegisters>();
    StateConsumer<V> consumer(op, plan);
    each_job<V>(op, plan, first, [&](const Job& job) { consumer.run(job); });
  } else {
    setmaxnreg_dec<4 * 128 - kStateRegisters - kConsumers * kOutputRegisters>();
    each_job<V>(op, plan, first, [&](const Job& job) { Producer<V>(op, plan, job).run(); });
  }
#endif
}

template <class Op>
std::optional<Declined> declines(const Op& op, const Context& context) {
  if (!context.device().hopper) return Declined::kArchitecture;
  if (Recurrence<Op>::token_step(op) < 0) return Declined::kOption;  // TMA cannot read backwards
  constexpr int kMostSlabs =
      Variant<Op, __half, 0>::kHalves && kHasStoreAsync ? 2 * kSlabs : kSlabs;
  if (const auto declined = chunked_scan_declines<kMostSlabs>(op, context)) return declined;
  if (op.sequences.tokens > INT32_MAX / 2) return Declined::kTooLarge;  // for TMA's coordinates
  return std::nullopt;
}

template <class Op>
int halves_of(const Op& op) {
  return op.d_state > kSlabs * kTileSide ? 2 : 1;
}

template <class Op>
int64_t blocks_of_whole_sequences(const Op& op) {
  return segment(op.sequences, 1, 1).expected * op.heads * ceil_div(op.head_dim, kTileSide) *
         halves_of(op);
}

// A block is alone on its SM, so nothing hides the filling and draining of its pipeline. The limit
// of four chunks has not been measured.
template <class Op>
bool suits(const Op& op, const Context& context) {
  return op.sequences.max_length << rank_shift_of(op) >= 4 * kChunkRows ||
         blocks_of_whole_sequences(op) <= context.device().sm_count;
}

inline int splits_to_fill(const SsdScan& op, const Context& context) {
  constexpr int64_t kFewestChunks = 3;  // in a split, to repay the cost of its partial state
  const int64_t splits = std::min(context.device().sm_count / blocks_of_whole_sequences(op),
                                  op.sequences.max_length / (kFewestChunks * kChunkRows));
  return std::clamp<int64_t>(splits, 1, kMostSplits / halves_of(op));
}

inline bool splitting_suits(const SsdScan& op, const Context& context) {
  return splits_to_fill(op, context) >= 2;
}

// The most splits, up to `splits`, at which `clusters` clusters are resident at once.
template <class V>
int resident_splits(int splits, int halves, int clusters, const Context& context) {
  const auto resident = [&] {
    allow_shared_memory(pipelined_scan<V>, sizeof(Memory<V>), context);
    cudaLaunchAttribute size = {cudaLaunchAttributeClusterDimension};
    size.val.clusterDim = {static_cast<unsigned>(splits * halves), 1, 1};
    const cudaLaunchConfig_t config = {size.val.clusterDim.x, kThreads, sizeof(Memory<V>),
                                       context.stream(),      &size,    1};
    int count = 0;
    check(cudaOccupancyMaxActiveClusters(&count, pipelined_scan<V>, &config), "sizing clusters");
    return count;
  };
  while (splits > 1 &&
         context.cached_query(pipelined_scan<V>, splits * halves, resident) < clusters)
    --splits;
  return splits;
}

// Scans the sequences of kShortestPrefill tokens or more.
template <int kRankShift, class Op>
void run(const Op& op, int splits, const Context& context) {
  const auto channels = [&](const Rows& rows, int box_rows) {
    return make_tensor_map({rows, op.sequences.tokens, 1, op.heads, op.head_dim},
                           box_rows >> kRankShift, 1);
  };
  const auto projection = [&](const Rows& rows, int box_rows) {
    return make_tensor_map(
        {rows, op.sequences.tokens, Recurrence<Op>::rank(op), op.groups, op.d_state},
        box_rows >> kRankShift, 1 << kRankShift);
  };
  const Segmentation sequences = segment(op.sequences, 1, 1);
  const int64_t slices = ceil_div(op.head_dim, kTileSide), width = op.heads * slices;
  const int halves = halves_of(op);
  const int in_grid = std::min(sequences.expected, INT32_MAX / (halves * width));
  Plan plan = {channels(op.x, kChunkRows),
               projection(op.B, kChunkRows),
               projection(op.C, kWarpRows),
               channels({op.y, op.heads * op.head_dim}, kWarpRows),
               sequences,
               FastDivmod(),
               FastDivmod(halves),
               FastDivmod(slices),
               FastDivmod(op.heads),
               FastDivmod(op.heads / op.groups),
               in_grid,
               nullptr};
  with_16_bit_type(op.type, [&](auto type) {
    using V = Variant<Op, decltype(type), kRankShift>;
    splits = resident_splits<V>(splits, halves, in_grid * width, context);
    const int size = splits * halves, blocks = in_grid * width * size;
    plan.splits = FastDivmod(splits);
    if (splits > 1) plan.partials = context.scratch<PartialState<kSlabs>>(blocks);
    launch_pdl_clusters(pipelined_scan<V>, blocks, size > 1 ? size : 0, kThreads, sizeof(Memory<V>),
                        context, op, plan);
  });
}

}  // namespace ssmrt::cuda::pipelined
