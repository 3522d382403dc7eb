// The host's side of the chunked scan: which calls it takes, how it splits them, and its launches.
#pragma once

#include "cuda/scan/chunked_sm80/mainloop.cuh"

namespace ssmrt::cuda {

// The chunked scan takes the sequences of kShortestPrefill tokens or more.
template <int kSlabs, class Op>
std::optional<Declined> chunked_scan_declines(const Op& op, const Context& context) {
  if (op.type == DType::kFloat32) return Declined::kType;
  if (op.sequences.max_length < kShortestPrefill) return Declined::kTooSmall;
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

// How many segments the longest sequence needs to give each SM `blocks` blocks.
template <class Op>
int64_t splits_to_fill(const Op& op, const Context& context, int blocks) {
  constexpr int64_t kFewestChunks = 3;  // in a segment, to repay the cost of its partial state
  const Sequences& sequences = op.sequences;
  const int64_t width = op.heads * ceil_div(op.head_dim, kTileSide);
  return std::min(
      blocks * context.device().sm_count * sequences.max_length / (width * sequences.tokens),
      (sequences.max_length << rank_shift_of(op)) / (kFewestChunks * kChunkRows));
}

// Splitting adds a launch and a first pass, which costs about half of the second.
template <int kBlocks, class Op>
bool splitting_suits(const Op& op, const Context& context) {
  return splits_to_fill(op, context, kBlocks) >= 3;
}

template <class Op>
void sum_angles_of_segments(const Op& op, int64_t partials, ChunkedPlan& plan,
                            const Context& context) {
  if (op.pairs == 0) return;
  plan.partial_angles = context.scratch<float>(partials * op.pairs);
  with_16_bit_type(op.type, [&](auto type) {
    launch(chunked_scan_angles<decltype(type)>, partials, 256, 0, context, op, plan.segments,
           plan.partial_angles);
  });
}

template <int kSlabs, class Op>
void run_chunked_scan(const Op& op, int64_t splits, const Context& context) {
  ChunkedPlan plan = {segment(op.sequences, kChunkRows >> rank_shift_of(op), splits),
                      static_cast<int>(ceil_div(op.head_dim, kTileSide))};
  const int64_t width = op.heads * plan.slices, partials = plan.segments.partials * width;
  const int64_t blocks = std::min(plan.segments.expected, INT32_MAX / width) * width;
  const bool hopper = context.device().hopper;
  if (partials > 0) {
    plan.partial_states = context.scratch<PartialState<kSlabs>>(partials);
    if constexpr (Recurrence<Op>::kRotary) sum_angles_of_segments(op, partials, plan, context);
  }
  with_16_bit_type(op.type, [&](auto type) {
    using T = decltype(type);
    constexpr size_t kShared = sizeof(ChunkMemory<T, kSlabs>);
    if (partials > 0) {
      launch(hopper ? chunked_scan<Op, T, kSlabs, true, false>
                    : chunked_scan<Op, T, kSlabs, false, false>,
             partials, kChunkThreads, kShared, context, op, plan);
    }
    launch(
        hopper ? chunked_scan<Op, T, kSlabs, true, true> : chunked_scan<Op, T, kSlabs, false, true>,
        blocks, kChunkThreads, kShared, context, op, plan);
  });
}

}  // namespace ssmrt::cuda
