// The candidates of SelectiveScan and DirectionalScan, the Mamba-1 scans.
#include <algorithm>
#include <cmath>

#include "cuda/kernels.h"
#include "cuda/scan/selective/apart.cuh"
#include "cuda/scan/selective/general.cuh"
#include "cuda/scan/selective/single_state.cuh"
#include "cuda/scan/selective/step.cuh"
#include "cuda/scan/selective/tiled.cuh"

namespace ssmrt::cuda {
namespace selective {
namespace {

using Op = DirectionalScan;

// The prefill kernels leave the short sequences of a packed batch.
void run_decodes(const Op& op, const Context& context) {
  if (!may_have_decodes(op.sequences)) return;
  step_declines(op) ? run_general(op, kShortestPrefill - 1, context) : run_step(op, context);
}

std::optional<Declined> tiled_declines(const Op& op, const Context&) {
  if (op.d_state % 2) return Declined::kShape;
  if (op.d_state > kMostTiledState || op.dt_rank > kMostTiledRank) return Declined::kTooLarge;
  return prefill_declines(op);
}

template <bool kSplit>
void run_tiled(const Op& op, const Context& context) {
  const int64_t warps = Solo::kBlocksOnSm * Solo::kWarps * context.device().sm_count;
  const int64_t splits = kSplit ? warps / independent_warps(op, kTile) : 1;
  with_type(op.type, [&](auto type) { launch_tiled<decltype(type), Solo>(op, splits, context); });
  run_decodes(op, context);
}

void run_relay(const Op& op, const Context& context) {
  with_type(op.type, [&](auto type) { launch_tiled<decltype(type), Relay>(op, 1, context); });
  run_decodes(op, context);
}

std::optional<Declined> relay_declines(const Op& op, const Context& context) {
  const size_t shared = op.type == DType::kFloat32 ? sizeof(TiledMemory<float, Relay>)
                                                   : sizeof(TiledMemory<__half, Relay>);
  if (shared > static_cast<size_t>(context.device().shared_memory)) return Declined::kArchitecture;
  return tiled_declines(op, context);
}

std::optional<Declined> relay_apart_declines(const Op& op, const Context& context) {
  return has_several_directions(op) ? relay_declines(op, context) : Declined::kOption;
}

enum Way { kTiled, kTiledSplit, kRelay, kRelayApart };

// Whether `kWay` should be the fastest. The times are microseconds, fitted to an H200 in 16 bits.
template <Way kWay>
bool tiling_suits(const Op& op, const Context& context) {
  const double length = op.sequences.max_length, sms = context.device().sm_count;
  const auto load = [&](const Op& form, int warps) {
    return independent_warps(form, warps * kTile) / sms;  // blocks for each SM
  };
  const auto in_turn = [](const Op& form) { return form.is_summed ? form.groups : 1; };
  const auto relay = [&](const Op& form) {
    return in_turn(form) * std::ceil(load(form, Relay::kWarps)) * (3.5 + 0.015 * length);
  };
  const double blocks = std::ceil(load(op, Solo::kWarps)), never = INFINITY;
  const double times[] = {in_turn(op) * (2.5 * std::ceil(blocks / Solo::kBlocksOnSm) +
                                         length * std::max(0.055, 0.03 * blocks)),
                          10 + 0.065 * length * load(apart(op), Solo::kWarps),
                          relay_declines(op, context) ? never : relay(op),
                          relay_apart_declines(op, context) ? never : 2 + 1.1 * relay(apart(op))};
  return std::min_element(std::begin(times), std::end(times)) == times + kWay;
}

std::optional<Declined> single_state_declines(const Op& op, const Context&) {
  if (op.d_state > 1 || op.dt_rank > kMostSingleStateRank) return Declined::kTooLarge;
  if (op.width % 8 || op.dt_rank % 2) return Declined::kShape;
  if (!rows_aligned(2 * size_of(op.type), op.type, op.dt)) return Declined::kAlignment;
  return prefill_declines(op);
}

template <bool kSplit>
void run_single_state(const Op& op, const Context& context) {
  const int64_t blocks = independent_warps(op, kSingleStateTile), sms = context.device().sm_count;
  const int64_t runs = ceil_div(op.sequences.max_length, kSingleStateTile);
  const int64_t most = std::clamp<int64_t>(16 * sms / blocks, 1, kMostSingleStateWarps);
  const int warps = ceil_div(runs, ceil_div(runs, most));
  const int64_t splits = kSplit && runs > 2 * warps ? 2 * sms / blocks : 1;
  with_type(op.type, [&](auto type) {
    for_each_pass(op, kSingleStateTile, kSingleStateTile * warps, splits, context,
                  [&](const Plan& plan, dim3 grid, bool has_outputs) {
                    launch_scan(single_state_scan<decltype(type)>, grid, dim3(32, warps), 0,
                                context, op, plan, has_outputs);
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
    {"tiled", run_tiled<false>, tiled_declines, tiling_suits<kTiled>},
    {"tiled_split", run_apart<run_tiled<true>>, tiled_declines, tiling_suits<kTiledSplit>},
    {"relay", run_relay, relay_declines, tiling_suits<kRelay>},
    {"relay_apart", run_apart<run_relay>, relay_apart_declines, tiling_suits<kRelayApart>},
    {"general", run_apart<run_all_general>},
};

}  // namespace
}  // namespace selective

void run(const DirectionalScan& op, const Context& context) {
  run_best(selective::kCandidates, op, context);
}

void run(const SelectiveScan& op, const Context& context) { run(DirectionalScan::of(op), context); }

}  // namespace ssmrt::cuda
