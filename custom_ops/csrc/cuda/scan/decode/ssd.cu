// The state streams through once, a thread taking 16 bytes of each of four channels. Memory
// bandwidth bounds it.
#include "cuda/arch/pdl.cuh"
#include "cuda/scan/decode/ssd.h"
#include "cuda/scan/recurrence.cuh"
#include "cuda/scan/segments.cuh"

namespace ssmrt::cuda {
namespace {

constexpr int kThreads = 128, kChannels = 4;
constexpr int kBlocksAtOnce = 8;  // on a multiprocessor; fewer keep too little in flight

struct StepPlan {
  int lane_shift;  // log2 of the lanes across d_state
  int slices;      // blocks across a head
  bool is_one_wave;
};

// A row that a warp takes in one pass needs fewer registers.
template <class T, class Stored, bool kOnePass>
__global__ void __launch_bounds__(kThreads, kOnePass ? kBlocksAtOnce : 4)
    ssd_step(const __grid_constant__ SsdScan op, StepPlan plan) {
  constexpr int kWidth = 16 / sizeof(Stored);
  if (plan.is_one_wave)
    pdl_launch_dependents();  // or the next kernel would crowd out our last blocks
  const unsigned heads = op.heads, width = heads * plan.slices, sequence = blockIdx.x / width;
  const int head = blockIdx.x % width / plan.slices, slice = blockIdx.x % width % plan.slices;
  const int64_t token = op.sequences.begin(sequence), length = op.sequences.length(sequence);
  if (length >= kShortestChunked) return pdl_wait();
  const int lanes = 1 << plan.lane_shift, lane = threadIdx.x & (lanes - 1);
  const int channel = ((slice * kThreads + threadIdx.x) >> plan.lane_shift) * kChannels;
  const int head_dim = op.head_dim, d_state = op.d_state;
  const int64_t column = int64_t{head} * head_dim + channel;
  const int64_t group = head / (heads / static_cast<unsigned>(op.groups));
  const int64_t row = op.sequences.slot(sequence) * op.state.row_size + column * d_state;
  const bool resumes = op.state.before(op.sequences, sequence);

  const float A = op.A[head], dt_bias = dt_bias_of(op, head);
  const float skip = skip_of(op, head, 0);

  float x[kChannels] = {}, sums[kChannels] = {};
#pragma unroll 1
  for (int n = kWidth * lane; n < d_state && channel < head_dim; n += kWidth * lanes) {
    const Stored* from = reinterpret_cast<const Stored*>(op.state.in) + row + n;
    Vector<Stored, kWidth> states[kChannels] = {};
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      if (resumes)
        reinterpret_cast<uint4&>(states[i]) =
            __ldcs(reinterpret_cast<const uint4*>(from + i * d_state));
    }
    pdl_wait();
    pdl_launch_dependents();
    if (length > 0) {
      float B[kWidth], C[kWidth];
      load_floats(op.B.row<T>(token) + group * d_state + n, B);
      load_floats(op.C.row<T>(token) + group * d_state + n, C);
      load_floats(op.x.row<T>(token) + column, x);
      const ScanStep step = scan_step(op, to_float(op.dt.row<T>(token)[head]) + dt_bias, A);
      const float loss = exp2_minus_one(kLog2E * step.log_decay);
#pragma unroll
      for (int i = 0; i < kChannels; ++i) {
        float S[kWidth];
        states[i].upcast(S);
#pragma unroll
        for (int e = 0; e < kWidth; ++e) {
          S[e] = fmaf(step.delta * x[i], B[e], fmaf(loss, S[e], S[e]));
          sums[i] = fmaf(S[e], C[e], sums[i]);
        }
        states[i] = Vector<Stored, kWidth>::downcast(S);
      }
    }
    Stored* to = reinterpret_cast<Stored*>(op.state.out) + row + n;
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {  // L2 may drop the state first, which saves a batch 2%
      __stcs(reinterpret_cast<uint4*>(to + i * d_state), reinterpret_cast<uint4&>(states[i]));
    }
    if constexpr (kOnePass) break;
  }

#pragma unroll
  for (float& sum : sums) sum = warp_sum(sum, lanes);
  if (length == 0 || lane > 0 || channel >= head_dim) return;
  float z[kChannels];
  if (op.z.data) load_floats(op.z.row<T>(token) + column, z);
#pragma unroll
  for (int i = 0; i < kChannels; ++i) {
    sums[i] = fmaf(op.D_per_channel ? skip_of(op, head, channel + i) : skip, x[i], sums[i]);
    if (op.z.data) sums[i] *= silu(z[i]);
  }
  store_floats(static_cast<T*>(op.y) + token * heads * head_dim + column, sums);
}

StepPlan plan_step(const SsdScan& op, DType stored) {
  int shift = 0;
  while (shift < 5 && 16 / size_of(stored) << shift < op.d_state) ++shift;
  return {shift, static_cast<int>(ceil_div(op.head_dim, kChannels * kThreads >> shift))};
}

}  // namespace

std::optional<Declined> ssd_step_declines(const SsdScan& op, DType stored) {
  const int64_t width = 16 / size_of(stored);
  if (op.head_dim % kChannels || op.d_state % width) return Declined::kShape;
  if (stored != DType::kFloat32 && op.d_state > 32 * width) return Declined::kTooLarge;
  const size_t four = kChannels * size_of(op.type);
  if (!rows_aligned(four, op.type, op.x, op.z) || !aligned(four, op.y) ||
      !rows_aligned(std::min<int64_t>(width * size_of(op.type), 16), op.type, op.B, op.C) ||
      !aligned(16, op.state.in, op.state.out)) {
    return Declined::kAlignment;
  }
  if (op.sequences.count * op.heads * plan_step(op, stored).slices > INT32_MAX) {
    return Declined::kTooLarge;
  }
  return std::nullopt;
}

void run_ssd_step(const SsdScan& op, DType stored, const Context& context) {
  StepPlan plan = plan_step(op, stored);
  const int64_t blocks = op.sequences.count * op.heads * plan.slices;
  plan.is_one_wave = blocks <= kBlocksAtOnce * context.device().sm_count;
  with_type(op.type, [&](auto type) {
    using T = decltype(type);
    const auto kernel = stored != DType::kFloat32 ? ssd_step<T, __nv_bfloat16, true>
                        : op.d_state <= 32 * 4    ? ssd_step<T, float, true>
                                                  : ssd_step<T, float, false>;
    launch_pdl(kernel, blocks, kThreads, 0, context, op, plan);
  });
}

}  // namespace ssmrt::cuda
