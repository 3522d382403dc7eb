// A task packs a run of K of all its tokens, which then stays in L2. For each 32 features it packs
// the same run of the weights, and multiplies it by all the tokens while it prefetches the next
// weights. So the weights are read where they lie, in the type in which they are stored. The
// bandwidth of L2 bounds it.
#include "cpu/gemm/bf16_gemm.h"

#if SSMRT_AMX

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {
namespace {

// The packed tokens take up to 768 KB. Sums of several runs wait in at most as much again.
constexpr int64_t kMostInputBlocks = 384, kMostSumBlocks = 192;
constexpr int64_t kMostWeightBlocks = 48;

Range block_of(Range whole, int64_t block) {
  const int64_t begin = whole.begin + block * kBlockSide;
  return {begin, std::min(whole.end, begin + kBlockSide)};
}

}  // namespace

void Bf16Gemm::pack_weights(Range features, Range inputs, Bf16Blocks to) const {
  if (weights) {
    const void* first = Input(weight_type, weights, depth).address(features.begin, inputs.begin);
    return pack_right_transposed(weight_type, {first, depth}, features.size(), inputs.size(), to);
  }
  pack_right(quantized, quantized.tile(features.begin / kBlockSide, inputs.begin / kBlockSide),
             ceil_div(inputs.size(), kBlockSide), to);
}

Upcoming Bf16Gemm::weights_at(Range features, int64_t input) const {
  if (weights) {
    const int64_t size = size_of(weight_type);
    const void* first = Input(weight_type, weights, depth).address(features.begin, input);
    return {reinterpret_cast<uintptr_t>(first), kBlockSide * size, depth * size, features.size()};
  }
  const uint8_t* first = quantized.tile(features.begin / kBlockSide, input / kBlockSide);
  const int64_t bytes = quantized.tile_bytes();
  return {reinterpret_cast<uintptr_t>(first), bytes, kLineBytes, bytes / kLineBytes};
}

int64_t Bf16Gemm::longest_run(int64_t token_blocks) const {
  return std::min(kMostInputBlocks / (token_blocks * x_parts()),
                  kMostWeightBlocks / weight_parts());
}

void Bf16Gemm::run(Range tokens, Range features, const Finish& finish) const {
  constexpr int64_t kSums = kBlockSide * kBlockSide;
  const int64_t down = ceil_div(tokens.size(), kBlockSide);
  const int64_t across = ceil_div(features.size(), kBlockSide);
  const int64_t all_steps = ceil_div(depth, kBlockSide);
  const Split runs{all_steps, ceil_div(all_steps, longest_run(down))};
  const int64_t most_steps = ceil_div(all_steps, runs.parts);
  const int64_t blocks = most_steps * (weight_parts() + down * x_parts());
  const int64_t sums_apart = runs.parts > 1 ? kSums : 0;
  const Buffer memory(blocks * Bf16Block::kWords + kSums + sums_apart * (down * across - 1));
  const Bf16Blocks right{reinterpret_cast<Bf16Block*>(memory.data()), weight_parts()};
  const Bf16Blocks left{right.from_step(most_steps).data, x_parts()};
  const Bf16Multiplier multiply(product);

  for (int64_t run = 0; run < runs.parts; ++run) {
    const int64_t steps = runs[run].size();
    const Range inputs = runs[run].scaled(kBlockSide, depth);
    const bool is_last = run + 1 == runs.parts;
    for (int64_t t = 0; t < down; ++t) {
      const Range own = block_of(tokens, t);
      pack_left(x_type, {Input(x_type, x).address(own.begin, inputs.begin), x.stride}, own.size(),
                inputs.size(), left.from_step(t * steps));
    }
    float* sums = memory.data() + blocks * Bf16Block::kWords;
    for (int64_t f = 0; f < across; ++f) {
      pack_weights(block_of(features, f), inputs, right);
      Upcoming next;
      if (f + 1 < across) {
        next = weights_at(block_of(features, f + 1), inputs.begin);
      } else if (!is_last) {
        next = weights_at(block_of(features, 0), inputs.end);
      }
      int64_t lines_left = next.lines;
      const int64_t share = ceil_div(lines_left, down);
      for (int64_t t = 0; t < down; ++t, sums += sums_apart) {
        lines_left -= next.lines = std::min(share, lines_left);
        multiply(left.from_step(t * steps), right, steps, sums, kBlockSide, run > 0, next);
        next.first += share * next.pitch;
        if (is_last) finish(block_of(tokens, t), block_of(features, f), sums);
      }
    }
  }
}

void Bf16Gemm::run(int64_t tokens, int64_t features, const Finish& finish,
                   const Context& context) const {
  const int64_t threads = useful_threads(context, (tokens / 8 + 8.0) * depth * features);
  const int64_t down = ceil_div(tokens, kBlockSide), across = ceil_div(features, kBlockSide);
  // Square tasks pack the least. With every core busy, packing a block costs about two products.
  Split rows{}, columns{};
  int64_t least_cost = INT64_MAX;
  const int64_t steps = ceil_div(depth, kBlockSide);
  const int64_t fewest = ceil_div(down, steps <= longest_run(16) ? 16 : 8);
  for (int64_t parts = fewest; parts <= std::min(down, fewest + threads); ++parts) {
    const int64_t height = ceil_div(down, parts);
    const int64_t widest = steps <= longest_run(height) ? across : kMostSumBlocks / height;
    const Split split = split_evenly(across, widest, parts, threads);
    const int64_t width = ceil_div(across, split.parts);
    const int64_t cost =
        ceil_div(parts * split.parts, threads) * (height * width + 2 * (height + width));
    if (cost < least_cost) least_cost = cost, rows = {down, parts}, columns = split;
  }
  parallel_for(context, threads, rows.parts * columns.parts, [&](int64_t task) {
    run(rows[task / columns.parts].scaled(kBlockSide, tokens),
        columns[task % columns.parts].scaled(kBlockSide, features), finish);
  });
}

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
