// The backward pass of SSDScan. ssd_bwd_state_passing sweeps each sequence both ways, for the state
// that enters each chunk and the gradient of the state that leaves it. Given those, the chunks are
// independent, and ssd_bwd_chunk_scan differentiates them.
#include "cuda/kernels.h"
#include "cuda/scan/backward/gate.cuh"
#include "cuda/scan/backward/ssd_chunk_scan.cuh"
#include "cuda/scan/backward/ssd_dt.cuh"
#include "cuda/scan/backward/ssd_generic_fp32.cuh"

namespace ssmrt::cuda::backward {
namespace {

using Op = Backward<SsdScan>;

constexpr int kGateThreads = 256;

// The gradient of z replaces the ungated y.
template <class T, int kCount>
__global__ void __launch_bounds__(kGateThreads)
    ssd_bwd_gate(const __grid_constant__ Op op, T* y_gradient) {
  const int64_t width = op.scan.heads * op.scan.head_dim;
  const int64_t at = (int64_t{blockIdx.x} * kGateThreads + threadIdx.x) * kCount;
  const int64_t token = at / width, column = at % width;
  if (token >= op.scan.sequences.tokens) return;
  float gradient[kCount], y[kCount], z[kCount];
  load_floats(op.gradients.y.row<T>(token) + column, gradient);
  load_floats(op.scan.z.row<T>(token) + column, z);
  load_floats(static_cast<T*>(op.gradients.z) + at, y);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    y[i] = gate_gradient(gradient[i], y[i], z[i]);
    gradient[i] *= silu(z[i]);
  }
  store_floats(static_cast<T*>(op.gradients.z) + at, y);
  store_floats(y_gradient + at, gradient);
}

// Differentiates the gate, kCount elements to a thread, and returns the problem that is left.
template <class T, int kCount>
Op without_gate(Op op, const Resources& resources) {
  const int64_t width = op.scan.heads * op.scan.head_dim, size = op.scan.sequences.tokens * width;
  if (!op.scan.z.data || size == 0) return op;
  SsdScan ungated = op.scan;
  ungated.z = {};
  ungated.y = op.gradients.z;
  ungated.state.out = resources.borrow<float>(op.pool_size * op.scan.state.row_size);
  cuda::run(ungated, resources.context);
  T* y_gradient = resources.borrow<T>(size);
  launch(ssd_bwd_gate<T, kCount>, ceil_div(size, kGateThreads * kCount), kGateThreads, 0,
         resources.context, op, y_gradient);
  op.gradients.y = {y_gradient, width};
  return op;
}

// The split of a group's slices with the least time on the busiest SM. A block's start
// and end, with its copy of the gradients of B and C, are guessed to cost as much as three slices.
int64_t choose_parts(int64_t blocks, int64_t slices, const Device& device) {
  const auto time = [&](int64_t parts) {
    return ceil_div(blocks * parts, device.sm_count) * (ceil_div(slices, parts) + 3);
  };
  int64_t best = 1;
  for (int64_t parts = 2; parts <= std::min<int64_t>(slices, device.sm_count); ++parts) {
    if (time(parts) < time(best)) best = parts;
  }
  return best;
}

// `run_chunks(plan)` fills the plan's terms and sums, with states of type State.
template <class State, class RunChunks>
void differentiate(const Op& op, int pass_width, const Resources& resources, RunChunks run_chunks) {
  const SsdScan& scan = op.scan;
  const Context& context = resources.context;
  const int64_t chunks = SsdChunks{scan.sequences}.numbers(), warps = chunks * scan.heads;
  const int64_t projected = scan.sequences.tokens * scan.groups * scan.d_state;
  SsdPlan plan = {ceil_div(scan.head_dim, kSide), ceil_div(scan.d_state, pass_width)};
  plan.parts =
      choose_parts(chunks * scan.groups, scan.heads / scan.groups * plan.slices, context.device());
  plan.decays = resources.borrow<ChunkDecays>(warps);
  plan.terms = resources.borrow<ChunkTerms>(warps * plan.slices * plan.passes);
  plan.states = resources.borrow<State>(chunks * scan.state.row_size);
  plan.state_gradients = resources.borrow<State>(chunks * scan.state.row_size);
  plan.B = PartialSums::of(op.gradients.B, projected, plan.parts, resources);
  plan.C = PartialSums::of(op.gradients.C, projected, plan.parts, resources);
  const int64_t skips = scan.D_per_channel ? scan.heads * scan.head_dim : scan.heads;
  const ParameterSums sums = {PartialSums::of(op.gradients.A, scan.heads, chunks, resources),
                              PartialSums::of(op.gradients.D, skips, chunks, resources),
                              PartialSums::of(op.gradients.dt_bias, scan.heads, chunks, resources)};

  const int64_t dt_blocks = ceil_div(warps, kDtWarps);
  launch(ssd_bwd_cumsum, dt_blocks, 32 * kDtWarps, 0, context, scan, plan.decays, chunks);
  run_chunks(plan);
  launch(ssd_bwd_dt, dt_blocks, 32 * kDtWarps, 0, context, op, plan, sums);
  for (const PartialSums& each : {plan.B, plan.C, sums.A, sums.D, sums.dt_bias}) {
    reduce(each, context);
  }
}

void run_generic(const Op& gated, const Resources& resources) {
  const Context& context = resources.context;
  Op op;
  with_type(gated.scan.type, [&](auto t) { op = without_gate<decltype(t), 1>(gated, resources); });
  differentiate<float>(op, kSide, resources, [&](const SsdPlan& plan) {
    launch(generic::ssd_bwd_state_passing, Sweep::blocks(op.scan, plan), generic::kThreads, 0,
           context, op, plan);
    for (int pass = 0; pass < plan.passes; ++pass) {
      launch(generic::ssd_bwd_chunk_scan, ChunkShare::blocks(op.scan, plan), generic::kThreads,
             sizeof(generic::ChunkMemory), context, op, plan, pass);
    }
  });
}

template <int kStages, bool kWgmma>
std::optional<Declined> tensor_cores_decline(const Op& op, const Resources& resources) {
  const SsdScan& scan = op.scan;
  if (scan.type == DType::kFloat32) return Declined::kType;
  if (scan.head_dim % 8 || scan.d_state % 8) return Declined::kShape;
  if (!rows_aligned(16, scan.type, scan.x, scan.z, scan.B, scan.C, op.gradients.y) ||
      !aligned(16, op.gradients.x, op.gradients.z, op.gradients.B, op.gradients.C)) {
    return Declined::kAlignment;
  }
  const Device& device = resources.context.device();
  if ((kWgmma && !device.hopper) ||
      tensor_cores::ChunkMemory::bytes(kStages) > device.shared_memory) {
    return Declined::kArchitecture;
  }
  return std::nullopt;
}

template <int kStages, bool kWgmma>
void run_on_tensor_cores(const Op& gated, const Resources& resources) {
  const Context& context = resources.context;
  with_16_bit_type(gated.scan.type, [&](auto t) {
    using T = decltype(t);
    const Op op = without_gate<T, 8>(gated, resources);
    differentiate<T>(op, tensor_cores::kPassWidth, resources, [&](const SsdPlan& plan) {
      launch(tensor_cores::ssd_bwd_state_passing<T>, Sweep::blocks(op.scan, plan), kWarpgroup,
             sizeof(tensor_cores::SweepMemory), context, op, plan);
      for (int pass = 0; pass < plan.passes; ++pass) {
        launch(tensor_cores::ssd_bwd_chunk_scan<T, kWgmma>, ChunkShare::blocks(op.scan, plan),
               tensor_cores::kChunkThreads, tensor_cores::ChunkMemory::bytes(kStages), context, op,
               plan, pass, kStages);
      }
    });
  });
}

constexpr Candidate<Op, Resources> kCandidates[] = {
    {"tiles_hopper", run_on_tensor_cores<2, true>, tensor_cores_decline<2, true>},
    {"tiles", run_on_tensor_cores<2, false>, tensor_cores_decline<2, false>},
    {"tiles_one_stage", run_on_tensor_cores<1, false>, tensor_cores_decline<1, false>},
    {"general", run_generic},
};

}  // namespace

void run(const Op& op, const Resources& resources) { run_best(kCandidates, op, resources); }

}  // namespace ssmrt::cuda::backward
