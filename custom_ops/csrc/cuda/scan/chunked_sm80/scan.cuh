// Whether and how the tensor-core scan runs: its candidates' conditions, and their launches.
#pragma once

#include "cuda/scan/chunked_sm80/mainloop.cuh"

namespace ssmrt::cuda {

// The chunked scan takes the sequences of kShortestChunked tokens or more.
template <int kSlabs, class Op>
std::optional<Declined> chunked_scan_declines(const Op& op, const Context& context) {
  if (op.type == DType::kFloat32) return Declined::kType;
  if (op.sequences.max_length < kShortestChunked) return Declined::kTooSmall;
  if (op.head_dim % 8 || op.d_state % 8) return Declined::kShape;
  // Positions within a sequence, and the bytes between a thread's rows, are 32-bit.
  const int64_t widest =
      std::max({op.heads * op.head_dim, op.x.stride, op.z.stride, op.B.stride, op.C.stride});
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
      blocks * context.device().sm_count * sequences.max_length / (width * sequences.tokens),
      (sequences.max_length << rank_shift_of(op)) / (kFewestChunks * kChunkRows));
}

// The first pass costs about half of the second, and a launch.
template <int kBlocks, class Op>
bool splitting_suits(const Op& op, const Context& context) {
  return pieces_to_fill(op, context, kBlocks) >= 3;
}

template <class Op>
void sum_angles_of_segments(const Op& op, int64_t records, ChunkedPlan& plan,
                            const Context& context) {
  if (op.pairs == 0) return;
  plan.angle_records = context.scratch<float>(records * op.pairs);
  with_16_bit_type(op.type, [&](auto type) {
    launch(sum_angles<decltype(type)>, records, 256, 0, context, op, plan.segments,
           plan.angle_records);
  });
}

template <int kSlabs, class Op>
void run_chunked_scan(const Op& op, int64_t pieces, const Context& context) {
  ChunkedPlan plan = {segment(op.sequences, kChunkRows >> rank_shift_of(op), pieces),
                      static_cast<int>(ceil_div(op.head_dim, kTileSide))};
  const int64_t width = op.heads * plan.slices, records = plan.segments.records * width;
  const int64_t blocks = std::min(plan.segments.expected, INT32_MAX / width) * width;
  const bool hopper = context.device().hopper;
  if (records > 0) {
    plan.state_records = context.scratch<StateRecord<kSlabs>>(records);
    if constexpr (kIsMamba3<Op>) sum_angles_of_segments(op, records, plan, context);
  }
  with_16_bit_type(op.type, [&](auto type) {
    using T = decltype(type);
    constexpr size_t kShared = sizeof(ChunkMemory<T, kSlabs>);
    if (records > 0) {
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
