// SSDScan. Single tokens go to the step kernel below, and longer sequences to the chunked scan; the
// recurrent scan takes whatever either declines.
#include "cuda/chunked_scan.cuh"
#include "cuda/kernels.h"
#include "cuda/recurrent_scan.cuh"

namespace ssmrt::cuda {
namespace {

constexpr int kStepThreads = 128, kStepChannels = 4;

struct StepPlan {
  int lane_shift;  // log2 of the lanes across d_state
  int slices;      // blocks across a head
};

// One token, or none, for each sequence that has no more. The state streams through once, a thread
// taking 16 bytes of each of four channels; memory bandwidth bounds it.
template <class T>
__global__ void __launch_bounds__(kStepThreads)
    ssd_step(const __grid_constant__ SsdScan op, StepPlan plan) {
  const unsigned heads = op.heads, width = heads * plan.slices, sequence = blockIdx.x / width;
  const int head = blockIdx.x % width / plan.slices, slice = blockIdx.x % width % plan.slices;
  const int64_t token = op.sequences.begin(sequence), length = op.sequences.length(sequence);
  if (length >= kShortestChunked) return;
  const int lanes = 1 << plan.lane_shift, lane = threadIdx.x & (lanes - 1);
  const int channel = ((slice * kStepThreads + threadIdx.x) >> plan.lane_shift) * kStepChannels;
  const int head_dim = op.head_dim, d_state = op.d_state;
  const int64_t column = int64_t{head} * head_dim + channel;
  const int64_t group = head / (heads / static_cast<unsigned>(op.groups));
  const float* from = op.state.before(op.sequences, sequence);
  float* to = op.state.after(op.sequences, sequence);

  float x[kStepChannels] = {}, sums[kStepChannels] = {};
  for (int n = 4 * lane; n < d_state && channel < head_dim; n += 4 * lanes) {
    const int64_t at = column * d_state + n;
    float S[kStepChannels][4] = {};
#pragma unroll
    for (int i = 0; i < kStepChannels; ++i) {
      if (from) load_floats(from + at + i * d_state, S[i]);
    }
    if (length > 0) {
      float B[4], C[4];
      load_floats(op.B.row<T>(token) + group * d_state + n, B);
      load_floats(op.C.row<T>(token) + group * d_state + n, C);
      load_floats(op.x.row<T>(token) + column, x);
      const float dt = to_float(op.dt.row<T>(token)[head]) + dt_bias_of(op, head);
      const ScanStep step = scan_step(op, dt, op.A[head]);
      const float loss = exp2_minus_one(kLog2E * step.log_decay);
#pragma unroll
      for (int i = 0; i < kStepChannels; ++i) {
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          S[i][e] = fmaf(step.delta * x[i], B[e], fmaf(loss, S[i][e], S[i][e]));
          sums[i] = fmaf(S[i][e], C[e], sums[i]);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kStepChannels; ++i) store_floats(to + at + i * d_state, S[i]);
  }

#pragma unroll
  for (float& sum : sums) sum = warp_sum(sum, lanes);
  if (length == 0 || lane > 0 || channel >= head_dim) return;
  float z[kStepChannels];
  if (op.z.data) load_floats(op.z.row<T>(token) + column, z);
#pragma unroll
  for (int i = 0; i < kStepChannels; ++i) {
    sums[i] = fmaf(skip_of(op, head, channel + i), x[i], sums[i]);
    if (op.z.data) sums[i] *= silu(z[i]);
  }
  store_floats(static_cast<T*>(op.y) + token * heads * head_dim + column, sums);
}

StepPlan plan_step(const SsdScan& op) {
  int shift = 0;
  while (shift < 5 && 4 << shift < op.d_state) ++shift;
  return {shift, static_cast<int>(ceil_div(op.head_dim, kStepChannels * kStepThreads >> shift))};
}

std::optional<Declined> step_declines(const SsdScan& op, const Context&) {
  if (op.head_dim % kStepChannels || op.d_state % 4) return Declined::kShape;
  const size_t vector = 4 * size_of(op.type);
  if (!rows_aligned(vector, op.type, op.x, op.z, op.B, op.C) || !aligned(vector, op.y) ||
      !aligned(16, op.state.in, op.state.out)) {
    return Declined::kAlignment;
  }
  if (op.sequences.count * op.heads * plan_step(op).slices > INT32_MAX) return Declined::kTooLarge;
  return std::nullopt;
}

void run_steps(const SsdScan& op, const Context& context) {
  if (!may_have_steps(op.sequences)) return;
  if (step_declines(op, context)) return run_recurrent_scan(op, 0, kShortestChunked - 1, context);
  const StepPlan plan = plan_step(op);
  with_type(op.type, [&](auto type) {
    launch(ssd_step<decltype(type)>, op.sequences.count * op.heads * plan.slices, kStepThreads, 0,
           context, op, plan);
  });
}

std::optional<Declined> chunked_declines(const SsdScan& op, const Context& context) {
  return op.d_state <= 2 * kTileSide ? chunked_scan_declines<2>(op, context)
                                     : chunked_scan_declines<4>(op, context);
}

std::optional<Declined> pipeline_declines(const SsdScan& op, const Context& context) {
  if (!context.device().hopper) return Declined::kArchitecture;
  if (op.d_state > 2 * kTileSide) return Declined::kTooLarge;
  return chunked_declines(op, context);
}

// With nothing beside it on its multiprocessor, a pipeline's filling and draining are not hidden.
// The eight chunks are a guess.
bool pipeline_suits(const SsdScan& op, const Context& context) {
  return op.sequences.max_length >= 8 * kChunkRows ||
         op.sequences.count * op.heads <= context.device().multiprocessors;
}

// Splits sequences until each multiprocessor has kBlocks blocks; 0 leaves them whole.
template <bool kPipelined, int kBlocks>
void run_chunked(const SsdScan& op, const Context& context) {
  const auto run =
      op.d_state <= 2 * kTileSide ? run_chunked_scan<2, SsdScan> : run_chunked_scan<4, SsdScan>;
  run(op, kPipelined, pieces_to_fill(op, context, kBlocks), context);
  run_steps(op, context);
}

constexpr Candidate<SsdScan, Context> kCandidates[] = {
    {"pipelined_split", run_chunked<true, 1>, pipeline_declines, splitting_suits<1>},
    {"pipelined", run_chunked<true, 0>, pipeline_declines, pipeline_suits},
    {"chunked_split", run_chunked<false, 2>, chunked_declines, splitting_suits<2>},
    {"chunked", run_chunked<false, 0>, chunked_declines},
    {"step",
     [](const SsdScan& op, const Context& context) {
       if (op.sequences.max_length >= kShortestChunked) {
         run_recurrent_scan(op, kShortestChunked, op.sequences.max_length, context);
       }
       run_steps(op, context);
     },
     [](const SsdScan& op, const Context& context) {
       return may_have_steps(op.sequences) ? step_declines(op, context) : Declined::kTooLarge;
     }},
    {"recurrent", run_recurrent_scan<SsdScan>},
};

}  // namespace

void run(const SsdScan& op, const Context& context) { run_best(kCandidates, op, context); }

}  // namespace ssmrt::cuda
