// The candidates of SelectiveScan and DirectionalScan, the Mamba-1 scans.
#include <cstdlib>

#include "cuda/kernels.h"
#include "cuda/scan/selective/general.cuh"
#include "cuda/scan/selective/single_state.cuh"
#include "cuda/scan/selective/step.cuh"
#include "cuda/scan/selective/tiled.cuh"

namespace ssmrt::cuda {
namespace selective {
namespace {

using Op = DirectionalScan;

int knob(const char* name, int usual) {
  const char* text = getenv(name);
  return text && *text ? atoi(text) : usual;
}

// y = the sum of the directions' outputs, gated. A thread takes kCount channels of a token.
template <class T, int kCount>
__global__ void __launch_bounds__(256)
    sum_directions(const __grid_constant__ Op op, const T* outputs) {
  pdl_launch_dependents();
  const int64_t at = (blockIdx.x * int64_t{blockDim.x} + threadIdx.x) * kCount;
  const int64_t token = at / op.width, channel = at - token * op.width;
  pdl_wait();
  if (token >= op.sequences.tokens) return;
  float y[kCount] = {}, other[kCount];
#pragma unroll
  for (int group = 0; group < Directions::kMost; ++group) {
    if (group >= op.groups) continue;
    load_floats(outputs + token * op.channels + group * op.width + channel, other);
#pragma unroll
    for (int e = 0; e < kCount; ++e) y[e] += other[e];
  }
  if (op.z.data) {
    load_floats(op.z.row<T>(token) + channel, other);
#pragma unroll
    for (int e = 0; e < kCount; ++e) y[e] *= silu(other[e]);
  }
  store_floats(static_cast<T*>(op.y) + at, y);
}

bool has_several_directions(const Op& op) { return op.is_summed && op.groups > 1; }

Op apart(Op op) {
  if (has_several_directions(op)) op.z = {};
  op.is_summed = false;
  return op;
}

// Runs the directions side by side into scratch memory, and then sums them.
template <void (*kRun)(const Op&, const Context&)>
void run_apart(const Op& op, const Context& context) {
  Op each = apart(op);
  if (!has_several_directions(op)) return kRun(each, context);
  with_type(op.type, [&](auto type) {
    using T = decltype(type);
    T* outputs = context.scratch<T>(op.sequences.tokens * op.channels);
    each.y = outputs;
    kRun(each, context);
    const bool vectors =
        op.width % 4 == 0 && rows_aligned(4 * sizeof(T), op.type, op.z, Rows{op.y, 0});
    launch_pdl(vectors ? sum_directions<T, 4> : sum_directions<T, 1>,
               ceil_div(op.sequences.tokens * op.width, vectors ? 1024 : 256), 256, 0, context, op,
               outputs);
  });
}

// The prefill kernels leave the short sequences of a packed batch.
void run_decodes(const Op& op, const Context& context) {
  if (!may_have_decodes(op.sequences)) return;
  step_declines(op) ? run_general(op, kShortestPrefill - 1, context) : run_step(op, context);
}

// Whether rows of x, dt, z and y can move `count` channels at a time.
std::optional<Declined> vectors_decline(const Op& op, int count) {
  const size_t bytes = std::min<size_t>(count * size_of(op.type), 16);
  if (op.width % count) return Declined::kShape;
  if (!rows_aligned(bytes, op.type, op.x, op.z, op.dt_rank ? Rows{} : op.dt, Rows{op.y, 0})) {
    return Declined::kAlignment;
  }
  return prefill_declines(op);
}

std::optional<Declined> tiled_declines(const Op& op, const Context&) {
  if (op.d_state % 4) return Declined::kShape;
  if (op.d_state > kMostTiledState) return Declined::kTooLarge;
  return vectors_decline(op, 2);
}

bool has_vector_projections(const Op& op) {
  return rows_aligned(4 * size_of(op.type), op.type, op.B, op.C);
}

template <bool kSplit>
void run_tiled(const Op& op, const Context& context) {
  const int64_t warps = knob("SCAN_FILL", 16) * context.device().sm_count;
  const int64_t splits =
      kSplit ? std::min(warps / independent_warps(op, kTile), op.sequences.max_length / 32) : 1;
  const int tiles = knob("SCAN_TILES", kSoloWarps);
  with_type(op.type, [&](auto type) {
    using T = decltype(type);
    for_each_pass(op, tiles * kTile, kTile, splits, context,
                  [&](const Plan& plan, dim3 grid, bool has_outputs) {
                    auto kernel = has_outputs ? tiled_scan<T, 1, false, true, 128, 4>
                                              : tiled_scan<T, 1, false, false, 128, 4>;
                    if constexpr (kIsHalf<T>) {
                      const int variant = has_outputs ? knob("SCAN_VAR", 0) : 0;
                      if (variant == 1) kernel = tiled_scan<T, 2, false, true, 128, 3>;
                      if (variant == 2) kernel = tiled_scan<T, 1, false, true, 128, 6>;
                    }
                    launch_pdl(kernel, grid, dim3(32, 1, tiles), 0, context, op, plan,
                               has_vector_projections(op));
                  });
  });
  run_decodes(op, context);
}

void run_relay(const Op& op, const Context& context) {
  const int alone = independent_warps(op, kTile) <= context.device().sm_count;
  const int warps = knob("SCAN_WARPS", alone ? 8 : 4), tiles = knob("SCAN_TILES", 1);
  with_type(op.type, [&](auto type) {
    using T = decltype(type);
    for_each_pass(op, tiles * kTile, kTile, 1, context, [&](const Plan& plan, dim3 grid, bool) {
      auto kernel = tiled_scan<T, 2, true, true, 256, 1>;
      if constexpr (kIsHalf<T>) {
        const int variant = knob("SCAN_VAR", 0);
        if (variant == 1) kernel = tiled_scan<T, 1, true, true, 256, 2>;
        if (variant == 2) kernel = tiled_scan<T, 2, true, true, 384, 1>;
      }
      launch_pdl(kernel, grid, dim3(32, warps, tiles), 0, context, op, plan,
                 has_vector_projections(op));
    });
  });
  run_decodes(op, context);
}

bool tiled_suits(const Op& op, const Context& context) {
  return independent_warps(op, kTile) >= 6 * context.device().sm_count ||
         op.sequences.max_length <= 2 * kTile;
}

bool tiled_split_suits(const Op& op, const Context& context) {
  return op.sequences.max_length >= 2048 &&
         3 * independent_warps(apart(op), kTile) <= context.device().sm_count;
}

bool relay_apart_suits(const Op& op, const Context& context) {
  return op.sequences.max_length * (op.groups - 1) >= 256 &&
         independent_warps(op, kTile) < context.device().sm_count;
}

std::optional<Declined> relay_apart_declines(const Op& op, const Context& context) {
  return has_several_directions(op) ? tiled_declines(op, context) : Declined::kOption;
}

std::optional<Declined> single_state_declines(const Op& op, const Context&) {
  if (op.d_state > 1 || op.dt_rank > kMostSingleStateRank) return Declined::kTooLarge;
  return vectors_decline(op, 8);
}

template <bool kSplit>
void run_single_state(const Op& op, const Context& context) {
  const int64_t blocks = independent_warps(op, kSingleStateTile), sms = context.device().sm_count;
  const int64_t runs = ceil_div(op.sequences.max_length, kSingleStateTile);
  const int64_t most = std::clamp<int64_t>(16 * sms / blocks, 1, kMostSingleStateWarps);
  const int warps = knob("SCAN_WARPS", ceil_div(runs, ceil_div(runs, most)));
  const int64_t splits = kSplit && runs > knob("SCAN_RUNS", 4) * warps ? 2 * sms / blocks : 1;
  with_type(op.type, [&](auto type) {
    for_each_pass(op, kSingleStateTile, kSingleStateTile * warps, splits, context,
                  [&](const Plan& plan, dim3 grid, bool has_outputs) {
                    launch_pdl(single_state_scan<decltype(type)>, grid, dim3(32, warps), 0, context,
                               op, plan, has_outputs);
                  });
  });
  run_decodes(op, context);
}

bool single_state_suits(const Op& op, const Context& context) {
  return independent_warps(op, kSingleStateTile) >= context.device().sm_count;
}

std::optional<Declined> only_steps_decline(const Op& op, const Context&) {
  return op.sequences.max_length < kShortestPrefill ? step_declines(op) : Declined::kTooLarge;
}

void run_all_general(const Op& op, const Context& context) {
  run_general(op, op.sequences.max_length, context);
}

constexpr Candidate<Op, Context> kCandidates[] = {
    {"step", run_step, only_steps_decline},
    {"single_state", run_single_state<false>, single_state_declines, single_state_suits},
    {"single_state_split", run_apart<run_single_state<true>>, single_state_declines},
    {"tiled", run_tiled<false>, tiled_declines, tiled_suits},
    {"tiled_split", run_apart<run_tiled<true>>, tiled_declines, tiled_split_suits},
    {"relay_apart", run_apart<run_relay>, relay_apart_declines, relay_apart_suits},
    {"relay", run_relay, tiled_declines},
    {"general", run_apart<run_all_general>},
};

}  // namespace
}  // namespace selective

void run(const DirectionalScan& op, const Context& context) {
  run_best(selective::kCandidates, op, context);
}

void run(const SelectiveScan& op, const Context& context) { run(DirectionalScan::of(op), context); }

}  // namespace ssmrt::cuda
