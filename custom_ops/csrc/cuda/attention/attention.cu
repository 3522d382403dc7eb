// The candidates of Attention and CachedAttention, and the host's side of their tile scheduler.
#include <algorithm>

#include "cuda/attention/flash_sm80.cuh"
#include "cuda/attention/flash_sm90.cuh"
#include "cuda/attention/generic_fp32.cuh"
#include "cuda/attention/short_sequences.h"
#include "cuda/attention/split_kv_merge.cuh"
#include "cuda/runtime/launch.cuh"

namespace ssmrt::cuda {
namespace attention {
namespace {

// A sequence with no more rows than this, such as a decoding one, is short: it is a single tile.
constexpr int kShortRows = 64;
// Positions within a sequence are 32-bit.
constexpr int64_t kMostPositions = int64_t{1} << 30;
// Half of the smallest L2 cache (A100) that the kernels are tuned for.
constexpr int64_t kBandBytes = 20 << 20;

struct Kernel {
  void (*entry)(Problem, TileScheduler);
  int width, tile_shift, threads, shared_bytes;
  int resident;  // blocks on an SM
};

// Calls make(constant) with the first of 64, 128 and 256 that holds the heads.
template <class Make>
Kernel with_width(const Problem& problem, Make make) {
  const int size = std::max(problem.head_dim, problem.value_dim);
  if (size <= 64) return make(std::integral_constant<int, 64>());
  if (size <= 128) return make(std::integral_constant<int, 128>());
  return make(std::integral_constant<int, 256>());
}

Kernel fp32_kernel(const Problem& problem) {
  return with_width(problem, [](auto width) {
    constexpr int kWidth = decltype(width)::value;
    using Tiling = Fp32Tiling<kWidth>;
    return Kernel{flash_attention_fp32<kWidth>, kWidth,           6, 128,
                  Tiling::kSharedBytes,         Tiling::kResident};
  });
}

Kernel sm80_kernel(const Problem& problem) {
  return with_width(problem, [&](auto width) {
    constexpr int kWidth = decltype(width)::value;
    using Tiling = Sm80Tiling<kWidth>;
    const auto entry = problem.type == DType::kFloat16
                           ? flash_attention_sm80<__half, kWidth>
                           : flash_attention_sm80<__nv_bfloat16, kWidth>;
    return Kernel{entry, kWidth, 6, 128, Tiling::kSharedBytes, Tiling::kResident};
  });
}

Kernel sm90_kernel(const Problem& problem) {
  return with_width(problem, [&](auto width) {
    constexpr int kWidth = decltype(width)::value;
    const auto entry = problem.type == DType::kFloat16
                           ? flash_attention_sm90<__half, kWidth>
                           : flash_attention_sm90<__nv_bfloat16, kWidth>;
    return Kernel{entry, kWidth, 7, 384, Sm90Tiling<kWidth>::kSharedBytes, 1};
  });
}

int64_t most_rows(const Problem& problem) {
  return problem.queries.max_length * problem.group.value();
}

bool equally_long(const Sequences& sequences) {
  return !sequences.is_padded && sequences.tokens == sequences.count * sequences.max_length;
}

// Plans split-KV for `busy` tiles, when `wave` blocks fill the GPU. Decoding sequences are bound by
// memory and differ in length, so they get several waves of small blocks. Others get one wave.
void plan_splits(TileScheduler& scheduler, const Problem& problem, int64_t busy, int64_t wave) {
  const bool is_short = scheduler.most_rows <= kShortRows;
  const int64_t bounded = problem.window + (int64_t{1} << scheduler.tile_shift);
  const int64_t reach = std::max<int64_t>(
      problem.causal && problem.window ? std::min(problem.max_keys, bounded) : problem.max_keys, 1);
  const int64_t wanted = is_short ? ceil_div(4 * wave, busy) : wave / busy;
  const int64_t splits =
      std::clamp<int64_t>(std::min(wanted, reach / (is_short ? 256 : 512)), 1, 128);
  scheduler.split_keys = round_up(ceil_div(reach, splits), 128);
  scheduler.splits = ceil_div(reach, scheduler.split_keys);
}

// Runs `kernel` on the short sequences or on the others.
void run_kernel(const Kernel& kernel, bool is_short, const Problem& problem,
                const Context& context) {
  const Sequences& queries = problem.queries;
  const int64_t tile_rows = int64_t{1} << kernel.tile_shift;
  const int64_t full_tiles = queries.tokens * problem.group.value() / tile_rows;
  TileScheduler scheduler{};
  scheduler.fewest_rows = is_short ? 1 : kShortRows + 1;
  scheduler.most_rows = is_short ? kShortRows : INT32_MAX;
  scheduler.tile_shift = kernel.tile_shift;
  scheduler.ragged = !is_short && !equally_long(queries);
  const int64_t units = problem.kv_heads * (scheduler.ragged ? 1 : queries.count);
  const int64_t tiles = is_short           ? 1
                        : scheduler.ragged ? full_tiles + queries.count
                                           : ceil_div(most_rows(problem), tile_rows);
  const int64_t blocks = units * tiles;
  if (blocks > INT32_MAX) throw InvalidArgument("the input is too large for one call: split it");
  scheduler.units = units;
  scheduler.tiles = tiles;
  const int64_t key_bytes = (problem.head_dim + problem.value_dim) * size_of(problem.type);
  scheduler.band = std::clamp<int64_t>(kBandBytes / key_bytes / (problem.max_keys + 1), 1, units);

  plan_splits(scheduler, problem, scheduler.ragged ? units * (full_tiles + 1) : blocks,
              kernel.resident * context.device().sm_count);
  if (scheduler.splits > 1) {
    scheduler.partial_rows = std::min(tile_rows, most_rows(problem));
    const int64_t partials = blocks * scheduler.partial_rows * scheduler.splits;
    scheduler.partial_outputs = context.scratch<float>(partials * kernel.width);
    scheduler.partial_stats = context.scratch<float2>(partials);
  }
  launch_pdl(kernel.entry, dim3(blocks, scheduler.splits), kernel.threads, kernel.shared_bytes,
             context, problem, scheduler);
  if (scheduler.splits > 1) {
    launch_pdl(split_kv_merge, dim3(blocks, scheduler.partial_rows), kernel.width, 0, context,
               problem, scheduler);
  }
}

template <Kernel (*kForLong)(const Problem&), Kernel (*kForShort)(const Problem&)>
void run_kernels(const Problem& problem, const Context& context) {
  const bool any_long = most_rows(problem) > kShortRows;
  if (any_long) run_kernel(kForLong(problem), false, problem, context);
  if (!any_long || !equally_long(problem.queries)) {
    run_kernel(kForShort(problem), true, problem, context);
  }
}

std::optional<Declined> sm80_declines(const Problem& problem, const Context&) {
  if (problem.type == DType::kFloat32) return Declined::kType;
  if (problem.head_dim % 8 || problem.value_dim % 8) return Declined::kShape;
  if (!rows_aligned(16, problem.type, problem.q, problem.k, problem.v) || !aligned(16, problem.y)) {
    return Declined::kAlignment;
  }
  return std::nullopt;
}

std::optional<Declined> sm90_declines(const Problem& problem, const Context& context) {
  if (!context.device().hopper) return Declined::kArchitecture;
  if (problem.mask.data || problem.bias.data || !(problem.scale > 0)) return Declined::kOption;
  if (most_rows(problem) <= kShortRows) return Declined::kTooSmall;
  return sm80_declines(problem, context);
}

bool sm90_suits(const Problem& problem, const Context&) { return problem.max_keys > 128; }

std::optional<Declined> split_declines(const Problem& problem, const Context& context) {
  if (const auto declined = sm80_declines(problem, context)) return declined;
  return short_sequences_decline(problem);
}

// Every 16 queries read all the keys again, so it is for problems that leave the GPU room.
bool split_suits(const Problem& problem, const Context& context) {
  const int64_t tiles = problem.queries.count * problem.heads * ceil_div(most_rows(problem), 16);
  return tiles * ceil_div(problem.max_keys, 32) <= 8 * context.device().sm_count;
}

std::optional<Declined> resident_declines(const Problem& problem, const Context& context) {
  if (!context.device().hopper) return Declined::kArchitecture;
  return split_declines(problem, context);
}

bool resident_suits(const Problem& problem, const Context&) {
  return problem.mask.data || problem.max_keys <= 384;
}

constexpr Candidate<Problem, Context> kCandidates[] = {
    {"split_keys", run_split_keys, split_declines, split_suits},
    {"resident_keys", run_resident_keys_sm90, resident_declines, resident_suits},
    {"warpgroups", run_kernels<sm90_kernel, sm80_kernel>, sm90_declines, sm90_suits},
    {"warps", run_kernels<sm80_kernel, sm80_kernel>, sm80_declines},
    {"general", run_kernels<fp32_kernel, fp32_kernel>},
};

}  // namespace

void attend(const Problem& problem, const Context& context) {
  if (most_rows(problem) > kMostPositions || problem.max_keys > kMostPositions) {
    throw InvalidArgument(
        "on a GPU, one sequence may have at most 2^30 keys, and 2^30 queries for each key/value "
        "head: split it");
  }
  run_best(kCandidates, problem, context);
}

}  // namespace attention

void run(const Attention& op, const Context& context) {
  attention::Problem problem{};
  problem.type = op.type;
  problem.queries = op.queries;
  problem.max_keys = op.keys.max_length;
  problem.set_heads(op.heads);
  problem.q = op.q;
  problem.k = op.k;
  problem.v = op.v;
  problem.causal = op.causal;
  problem.align_end = op.align_end;
  problem.mask = op.mask;
  problem.bias = op.bias;
  problem.y = op.y;
  attention::attend(problem, context);
}

}  // namespace ssmrt::cuda
