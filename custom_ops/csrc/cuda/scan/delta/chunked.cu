// The host's side of the chunked delta rule, which chunk.cuh describes.
#include <algorithm>
#include <cmath>

#include "cuda/runtime/launch.cuh"
#include "cuda/scan/delta/kernels.h"
#include "cuda/scan/delta/scan.cuh"
#include "cuda/scan/delta/solve.cuh"

namespace ssmrt::cuda::delta {
namespace {

constexpr int kNormThreads = 256, kNormLanes = 16;

// Normalises q (blockIdx.y = 0) and k into `to`. kNormLanes threads take one head of one token.
__global__ void __launch_bounds__(kNormThreads)
    delta_normalize(const __grid_constant__ GatedDeltaRule op, __half* to) {
  const int64_t rows = op.sequences.tokens * op.key_heads;
  const int64_t row = (int64_t{blockIdx.x} * kNormThreads + threadIdx.x) / kNormLanes;
  const int column = 8 * (threadIdx.x % kNormLanes);
  const bool exists = row < rows && column < op.key_dim;
  float values[8] = {}, squares = 0;
  if (exists) {
    const __half* token = (blockIdx.y ? op.k : op.q).row<__half>(row / op.key_heads);
    load_floats(token + row % op.key_heads * op.key_dim + column, values);
  }
  for (float u : values) squares = fmaf(u, u, squares);
  const float factor = norm_factor(op, warp_sum(squares, kNormLanes));
  for (float& u : values) u *= factor;
  if (exists) store_floats(to + (blockIdx.y * rows + row) * op.key_dim + column, values);
}

// The kernels fold the norms into their 16-bit operands, for which fp16 has too little range: the
// factor of a zero key is 1000. So fp16 queries and keys are normalised first.
GatedDeltaRule with_normalized_inputs(GatedDeltaRule op, const Context& context) {
  const int64_t width = op.key_heads * op.key_dim, size = op.sequences.tokens * width;
  __half* both = context.scratch<__half>(2 * size);
  const int64_t blocks = ceil_div(op.sequences.tokens * op.key_heads * kNormLanes, kNormThreads);
  launch(delta_normalize, dim3(blocks, 2), kNormThreads, 0, context, op, both);
  op.q = {both, width};
  op.k = {both + size, width};
  op.normalize = false;
  return op;
}

}  // namespace

std::optional<Declined> chunked_declines(const GatedDeltaRule& op, const Context& context) {
  if (op.type == DType::kFloat32) return Declined::kType;
  if (op.g_per_channel) return Declined::kOption;
  if (op.key_dim % 8 || op.value_dim % 8) return Declined::kShape;
  if (op.sequences.max_length < kShortestPrefill) return Declined::kTooSmall;
  if (op.key_dim > kPanels * kTileSide || op.sequences.tokens * op.heads > INT32_MAX / 2) {
    return Declined::kTooLarge;
  }
  if (!rows_aligned(16, op.type, op.q, op.k, op.v) || !aligned(16, op.y)) {
    return Declined::kAlignment;
  }
  return recurrent_declines(op, context);  // it takes the sequences that are decoding
}

int splits_to_fill(const GatedDeltaRule& op, const Context& context) {
  const Sequences& sequences = op.sequences;
  const int64_t blocks = ceil_div(sequences.tokens, sequences.max_length) * op.heads *
                         ceil_div(op.value_dim, kTileSide);
  return std::clamp<int64_t>(context.device().sm_count / blocks, 1, ChunkedPlan::kMostSplits);
}

void run_chunked(const GatedDeltaRule& given, bool wgmma, int splits, const Context& context) {
  const bool needs_normalizing = given.normalize && given.type == DType::kFloat16;
  const GatedDeltaRule op = needs_normalizing ? with_normalized_inputs(given, context) : given;
  const int64_t count = op.sequences.count;
  const int64_t entries = (op.sequences.tokens / kChunk + count) * op.heads;
  ChunkedPlan plan{context.scratch<SolvedChunk>(entries)};
  plan.parts = op.beta_sigmoid && op.beta_scale <= 1 ? 1 : 2;
  plan.slices = ceil_div(op.value_dim, kTileSide);
  plan.stages = std::min<int>(kMostStages, context.device().shared_memory / sizeof(Stage));
  plan.splits = splits;
  constexpr float kShrink = 0.35f;  // from one share to the next; the best on an H200
  for (int i = 0; i < splits; ++i) {
    plan.bounds[i] = (1 - std::pow(kShrink, i)) / (1 - std::pow(kShrink, splits));
  }
  if (splits > 1 && op.state.in) {
    plan.initial_states = context.scratch<float>(count * op.state.row_size);
  }
  with_16_bit_type(op.type, [&](auto type) {
    using T = decltype(type);
    constexpr decltype(&delta_scan<T, false, 1>) kScans[2][2] = {
        {delta_scan<T, false, 1>, delta_scan<T, false, 2>},
        {delta_scan<T, true, 1>, delta_scan<T, true, 2>}};
    launch(wgmma ? delta_solve<T, true> : delta_solve<T, false>, entries, 128, sizeof(SolveMemory),
           context, op, plan);
    launch(kScans[wgmma][plan.parts - 1], count * op.heads * plan.slices * splits, 256,
           plan.stages * sizeof(Stage), context, op, plan);
  });
}

}  // namespace ssmrt::cuda::delta
