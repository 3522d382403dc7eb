// The kernels and launches around the tensor-core scan of chunk_loop.cuh. A whole sequence takes
// one pass. A split one takes two: the first leaves what each segment adds to the state, and the
// second folds those into the state that enters its segment and computes the outputs.
#pragma once

#include "cuda/chunk_loop.cuh"

namespace ssmrt::cuda {

struct ChunkedPlan {
  Segmentation segments;
  int slices;  // blocks across a head
  void* state_records = nullptr;
  float* angle_records = nullptr;
};

// Scans one segment. In the first pass, the block of segment i writes record i: it scans segment
// i - 1 from zero.
template <class Op, class T, int kSlabs, bool kHopper, bool kOutputs>
__device__ __forceinline__ void scan_segment(const Op& op, const ChunkedPlan& plan,
                                             const Segment& segment, int column) {
  const int width = op.heads * plan.slices;
  const int back = !kOutputs && segment.index > 0;
  ChunkWork work;
  work.head = column / plan.slices;
  work.group = work.head / (static_cast<int>(op.heads) / static_cast<int>(op.groups));
  work.channel = column % plan.slices * kTileSide;
  const int skipped = (segment.index - back) * plan.segments.length;
  work.first = op.sequences.begin(segment.sequence) + skipped;
  work.rest = __shfl_sync(kWholeWarp, int(op.sequences.length(segment.sequence)), 0) - skipped;
  work.length = kOutputs || back ? min(work.rest, plan.segments.length) : 0;
  ChunkedScan<Op, T, kSlabs, kHopper, kOutputs> scan(op, work);

  auto* records = static_cast<StateRecord<kSlabs>*>(plan.state_records) + column;
  const int first_record = segment.record - segment.index;
  if (kOutputs && segment.count > 1) {
    for (int i = first_record; i <= segment.record; ++i) scan.state.fold(records[i * width]);
  } else if (!back) {
    scan.state.load(op, work, op.state.before(op.sequences, segment.sequence));
    if constexpr (kIsMamba3<Op>) scan.state.template settle<T>(op, work, segment.sequence);
  }
  if constexpr (kIsMamba3<Op>) {
    if (const int j = threadIdx.x; j < op.pairs) {
      float angle = 0;
      if (segment.count > 1) {
        for (int i = first_record; i <= segment.record - back; ++i) {
          angle = wrap_angle(angle + plan.angle_records[(i * width + column) * op.pairs + j]);
        }
      } else if (const float* before = op.angle_state.before(op.sequences, segment.sequence)) {
        angle = before[work.head * op.pairs + j];
      }
      scan.angles()[j] = angle;
    }
  }

  scan.run();

  if constexpr (!kOutputs) {
    scan.state.record(records[segment.record * width], approx_exp2(scan.log2_decay));
  } else if (segment.index + 1 == segment.count) {
    scan.state.store(op, work, op.state.after(op.sequences, segment.sequence));
    if constexpr (kIsMamba3<Op>) scan.store_carried(segment.sequence);
  }
}

template <class Op, class T, int kSlabs, bool kHopper, bool kOutputs>
__global__ void __launch_bounds__(kChunkThreads, 2)
    chunked_scan(const __grid_constant__ Op op, const __grid_constant__ ChunkedPlan plan) {
  if constexpr (!kHopper || kCompilingForHopper) {
    const unsigned width = op.heads * plan.slices;
    for (unsigned number = blockIdx.x / width;; number += gridDim.x / width) {
      const Segment segment = plan.segments.find(op.sequences, number, !kOutputs);
      if (segment.sequence < 0) return;
      scan_segment<Op, T, kSlabs, kHopper, kOutputs>(op, plan, segment, blockIdx.x % width);
      __syncthreads();
    }
  }
}

// The chunked scan takes the sequences of kShortestChunked tokens or more.
template <int kSlabs, class Op>
std::optional<Declined> chunked_scan_declines(const Op& op, const Context& context) {
  if (op.type == DType::kFloat32) return Declined::kType;
  if (op.sequences.max_length < kShortestChunked) return Declined::kTooSmall;
  if (op.head_dim % 8 || op.d_state % 8) return Declined::kShape;
  // Positions within a sequence, and the bytes between a thread's rows, are 32-bit.
  const int64_t widest = std::max({op.x.stride, op.z.stride, op.B.stride, op.C.stride});
  if (op.d_state > kSlabs * kTileSide || widest > INT32_MAX / 8 ||
      std::max(op.sequences.max_length, op.sequences.count) > INT32_MAX / 2) {
    return Declined::kTooLarge;
  }
  if (!rows_aligned(16, op.type, op.x, op.z, op.B, op.C) ||
      !aligned(16, op.y, op.state.in, op.state.out)) {
    return Declined::kAlignment;
  }
  if (sizeof(ChunkMemory<__half, kSlabs>) > static_cast<size_t>(context.device().shared_memory)) {
    return Declined::kArchitecture;
  }
  return std::nullopt;
}

// How many segments of the longest sequence give each multiprocessor `blocks` blocks.
template <class Op>
int64_t pieces_to_fill(const Op& op, const Context& context, int blocks) {
  constexpr int64_t kFewestChunks = 3;  // in a segment, to make up for its record
  const Sequences& sequences = op.sequences;
  const int64_t width = op.heads * ceil_div(op.head_dim, kTileSide);
  return std::min(
      blocks * context.device().multiprocessors * sequences.max_length / (width * sequences.tokens),
      (sequences.max_length << rank_shift_of(op)) / (kFewestChunks * kChunkRows));
}

// The first pass costs about half of the second, and a launch.
template <class Op>
bool splitting_suits(const Op& op, const Context& context) {
  return pieces_to_fill(op, context, 2) >= 3;
}

template <int kSlabs, class Op>
void run_chunked_scan(const Op& op, int64_t pieces, const Context& context) {
  ChunkedPlan plan = {segment(op.sequences, kChunkRows >> rank_shift_of(op), pieces),
                      static_cast<int>(ceil_div(op.head_dim, kTileSide))};
  const int64_t width = op.heads * plan.slices, records = plan.segments.records * width;
  const int64_t blocks = std::min(plan.segments.expected, INT32_MAX / width) * width;
  const bool hopper = context.device().hopper;
  with_16_bit_type(op.type, [&](auto type) {
    using T = decltype(type);
    constexpr size_t kShared = sizeof(ChunkMemory<T, kSlabs>);
    if (records > 0) {
      plan.state_records = context.scratch<StateRecord<kSlabs>>(records);
      if constexpr (kIsMamba3<Op>) {
        if (op.pairs > 0) {
          plan.angle_records = context.scratch<float>(records * op.pairs);
          launch(sum_angles<T>, records, 256, 0, context, op, plan.segments, plan.angle_records);
        }
      }
      launch(hopper ? chunked_scan<Op, T, kSlabs, true, false>
                    : chunked_scan<Op, T, kSlabs, false, false>,
             records, kChunkThreads, kShared, context, op, plan);
    }
    launch(
        hopper ? chunked_scan<Op, T, kSlabs, true, true> : chunked_scan<Op, T, kSlabs, false, true>,
        blocks, kChunkThreads, kShared, context, op, plan);
  });
}

}  // namespace ssmrt::cuda
