// Mamba-2's decode step.
//
// A thread owns 16 bytes of the state in each of four channels, and up to 32 lanes lie across
// d_state. The state is read and written once, so memory bandwidth bounds the kernel.
#include "cuda/arch/fast_divmod.cuh"
#include "cuda/arch/pdl.cuh"
#include "cuda/scan/decode/decode.h"
#include "cuda/scan/recurrence.cuh"
#include "cuda/scan/segments.cuh"

namespace ssmrt::cuda {
namespace {

constexpr int kThreads = 128, kChannels = 4;
constexpr int kBlocksPerSm = 8;  // fewer keep too few loads in flight

struct DecodePlan {
  int lane_shift;                             // log2 of the lanes across d_state
  FastDivmod slices, heads, heads_per_group;  // blockIdx.x counts (sequence, head, slice)
  bool is_one_wave;
  bool waits_first;  // the kernel before it may write the state, the weights or the indices
};

// kOnePass: a warp covers d_state with one load for each lane, which needs fewer registers.
template <class T, class Stored, bool kOnePass>
__global__ void __launch_bounds__(kThreads, kOnePass ? kBlocksPerSm : 4)
    ssd_decode(const __grid_constant__ SsdScan op, DecodePlan plan) {
  constexpr int kWidth = 16 / sizeof(Stored);
  int sequence = blockIdx.x;
  const int slice = plan.slices.divmod(sequence), head = plan.heads.divmod(sequence);
  const int lanes = 1 << plan.lane_shift, lane = threadIdx.x & (lanes - 1);
  const int channel = ((slice * kThreads + threadIdx.x) >> plan.lane_shift) * kChannels;
  const int head_dim = op.head_dim, d_state = op.d_state;
  const int64_t column = int64_t{head} * head_dim + channel;
  const int64_t group = plan.heads_per_group.quotient(head);
  if (plan.waits_first) pdl_wait();
  // With more waves, the next kernel's blocks would take the SMs that our last blocks need.
  if (plan.is_one_wave) pdl_launch_dependents();
  const int64_t token = op.sequences.begin(sequence), length = op.sequences.length(sequence);
  if (length >= kShortestPrefill) return pdl_wait();
  const int64_t row = op.sequences.slot(sequence) * op.state.row_size + column * d_state;
  const bool resumes = op.state.before(op.sequences, sequence);

  const Recurrence<SsdScan> recurrence(op, head);
  const float skip = recurrence.skip(op, head, 0);

  float x[kChannels] = {}, sums[kChannels] = {};
#pragma unroll 1
  for (int n = kWidth * lane; n < d_state && channel < head_dim; n += kWidth * lanes) {
    const Stored* from = static_cast<const Stored*>(op.state.in) + row + n;
    Vector<Stored, kWidth> states[kChannels] = {};
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      if (!resumes) continue;
      const auto* at = reinterpret_cast<const uint4*>(from + i * d_state);
      reinterpret_cast<uint4&>(states[i]) = __ldcs(at);
    }
    pdl_wait();
    pdl_launch_dependents();
    if (length > 0) {
      float B[kWidth], C[kWidth];
      load_floats(op.B.row<T>(token) + group * d_state + n, B);
      load_floats(op.C.row<T>(token) + group * d_state + n, C);
      load_floats(op.x.row<T>(token) + column, x);
      const Coefficients step = recurrence.discretize({to_float(op.dt.row<T>(token)[head])});
      const float decay_less_1 = exp2_minus_one(kLog2E * step.log_decay);
#pragma unroll
      for (int i = 0; i < kChannels; ++i) {
        float S[kWidth];
        states[i].upcast(S);
#pragma unroll
        for (int e = 0; e < kWidth; ++e) {
          S[e] = fmaf(step.delta * x[i], B[e], fmaf(decay_less_1, S[e], S[e]));
          sums[i] = fmaf(S[e], C[e], sums[i]);
        }
        states[i] = Vector<Stored, kWidth>::downcast(S);
      }
    }
    Stored* to = static_cast<Stored*>(op.state.out) + row + n;
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {  // streaming stores save a batch 2%
      __stcs(reinterpret_cast<uint4*>(to + i * d_state), reinterpret_cast<uint4&>(states[i]));
    }
    if constexpr (kOnePass) break;
  }

#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
#pragma unroll
    for (float& sum : sums) {  // without branches, so that the four shuffles overlap
      const float other = __shfl_xor_sync(kFullMask, sum, distance);
      sum += distance < lanes ? other : 0;
    }
  }
  if (length == 0 || lane > 0 || channel >= head_dim) return;
  float z[kChannels];
  if (op.z.data) load_floats(op.z.row<T>(token) + column, z);
#pragma unroll
  for (int i = 0; i < kChannels; ++i) {
    sums[i] = fmaf(op.D_per_channel ? recurrence.skip(op, head, channel + i) : skip, x[i], sums[i]);
    if (op.z.data) sums[i] *= silu(z[i]);
  }
  store_floats(static_cast<T*>(op.y) + token * op.heads * head_dim + column, sums);
}

DecodePlan plan_decode(const SsdScan& op) {
  int shift = 0;
  while (shift < 5 && 16 / size_of(op.state.type) << shift < op.d_state) ++shift;
  return {shift, FastDivmod(ceil_div(op.head_dim, kChannels * kThreads >> shift)),
          FastDivmod(op.heads), FastDivmod(op.heads / op.groups)};
}

}  // namespace

std::optional<Declined> decode_declines(const SsdScan& op) {
  const int64_t width = 16 / size_of(op.state.type);
  if (op.head_dim % kChannels || op.d_state % width) return Declined::kShape;
  if (op.state.type != DType::kFloat32 && op.d_state > 32 * width) return Declined::kTooLarge;
  const size_t four = kChannels * size_of(op.type);
  if (!rows_aligned(four, op.type, op.x, op.z) || !aligned(four, op.y) ||
      !rows_aligned(std::min<int64_t>(width * size_of(op.type), 16), op.type, op.B, op.C) ||
      !aligned(16, op.state.in, op.state.out)) {
    return Declined::kAlignment;
  }
  if (op.sequences.count * op.heads * op.head_dim > INT32_MAX) {
    return Declined::kTooLarge;
  }
  return std::nullopt;
}

void run_decode(const SsdScan& op, const Context& context) {
  DecodePlan plan = plan_decode(op);
  const int64_t blocks = op.sequences.count * op.heads * plan.slices.value();
  if (blocks == 0) return;
  plan.is_one_wave = blocks <= kBlocksPerSm * context.device().sm_count;
  plan.waits_first = !context.overlaps;
  with_type(op.type, [&](auto type) {
    using T = decltype(type);
    const auto kernel = op.state.type != DType::kFloat32 ? ssd_decode<T, __nv_bfloat16, true>
                        : op.d_state <= 32 * 4           ? ssd_decode<T, float, true>
                                                         : ssd_decode<T, float, false>;
    if (!context.device().hopper) return launch(kernel, blocks, kThreads, 0, context, op, plan);
    // Even if it must wait for the kernel before it, its own launch need not.
    cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
    early.val.programmaticStreamSerializationAllowed = true;
    const cudaLaunchConfig_t config{row_of(blocks), kThreads, 0, context.stream(), &early, 1};
    check(cudaLaunchKernelEx(&config, kernel, op, plan), "launching a kernel");
  });
}

}  // namespace ssmrt::cuda
