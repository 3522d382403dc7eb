// The backward pass of SelectiveScan, for every size and type, in three kernels.
//
// chunk_state finds what each chunk of 16 tokens adds to the state after it, and to the gradient of
// the state before it. state_passing carries those both ways along each sequence. chunk_scan then
// recomputes each chunk from its state and walks back through it. In the first and third, a lane
// holds one channel's chunk in registers and loops over d_state. Instruction issue bounds them.
#include <algorithm>

#include "cuda/scan/backward/chunks.cuh"
#include "cuda/scan/backward/gate.cuh"
#include "cuda/scan/backward/sums.cuh"

namespace ssmrt::cuda::backward {
namespace {

using Op = Backward<SelectiveScan>;

constexpr int kTokens = 16, kPass = 16, kWarps = 4, kSweepThreads = 128;
using SelectiveChunks = Chunks<kTokens>;
using PerToken = float[kTokens];

struct Plan {
  int64_t chunks;
  int64_t parts;  // the warps that share the channels of a chunk and group
  // (chunks, d_state, channels). A's gradient replaces the states.
  float *states, *state_gradients;
  float* total_deltas;     // (chunks, channels)
  PartialSums B, C;        // a copy for each part
  PartialSums D, dt_bias;  // a copy for each chunk
};

// For each element of a pass: the tokens' B, then their C.
using Projections = float[kPass][2 * kTokens + 4];

// Hides the sum from the compiler, which would otherwise multiply out each 64-bit address.
template <class T>
__device__ __forceinline__ void advance(T*& pointer, int64_t elements) {
  pointer += elements;
  asm("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
}

// A warp's chunk, and its runs of 32 channels of one group.
class ChunkWarp {
 public:
  __device__ __forceinline__ ChunkWarp(const SelectiveScan& op, const Plan& plan) : op_(op) {
    Coordinates warp{int64_t{blockIdx.x} * kWarps + threadIdx.x / 32};
    part = warp.next(plan.parts);
    group_ = warp.next(op.groups);
    number = warp.rest;
    if (number >= plan.chunks) return;
    const Chunk chunk = SelectiveChunks{op.sequences}[number];
    tokens = chunk.tokens;
    first_ = op.reverse ? op.sequences.begin(chunk.sequence + 1) - 1 - chunk.skipped
                        : op.sequences.begin(chunk.sequence) + chunk.skipped;
    const int64_t per_group = op.channels / op.groups, runs = ceil_div(per_group, 32);
    begin = group_ * per_group + part * runs / plan.parts * 32;
    end = group_ * per_group + min((part + 1) * runs / plan.parts * 32, per_group);
  }

  // A lane past the last channel has none.
  __device__ __forceinline__ int tokens_of(int64_t channel) const {
    return channel < end ? tokens : 0;
  }

  // The first `count` tokens of a column of each input, then zeros. The loads go out together.
  template <int kInputs>
  __device__ __forceinline__ void load(const Rows (&inputs)[kInputs], int64_t column, int count,
                                       PerToken (&values)[kInputs]) const {
    with_type(op_.type, [&](auto type) {
      decltype(type) stored[kInputs][kTokens] = {};
#pragma unroll
      for (int i = 0; i < kInputs; ++i) {
        if (!inputs[i].data) continue;
        const auto* from = inputs[i].template row<decltype(type)>(first_) + column;
        const int64_t step = op_.reverse ? -inputs[i].stride : inputs[i].stride;
#pragma unroll
        for (int t = 0; t < kTokens; ++t, advance(from, step)) {
          if (t < count) stored[i][t] = *from;
        }
      }
#pragma unroll
      for (int i = 0; i < kInputs * kTokens; ++i) {
        values[i / kTokens][i % kTokens] = to_float(stored[i / kTokens][i % kTokens]);
      }
    });
  }

  __device__ __forceinline__ void store(void* all, int64_t channel, const PerToken& values) const {
    const int count = tokens_of(channel);
    const int64_t step = op_.reverse ? -op_.channels : op_.channels;
    with_type(op_.type, [&](auto type) {
      auto* to = static_cast<decltype(type)*>(all) + first_ * op_.channels + channel;
#pragma unroll
      for (int t = 0; t < kTokens; ++t, advance(to, step)) {
        if (t < count) *to = from_float<decltype(type)>(values[t]);
      }
    });
  }

  // Prefetches a run of channels of two inputs, one for each half of the warp.
  __device__ __forceinline__ void prefetch(const Rows& lower, const Rows& upper,
                                           int64_t run) const {
    const Rows rows = threadIdx.x % 32 < kTokens ? lower : upper;
    const int t = threadIdx.x % kTokens;
    if (run >= end || t >= tokens || !rows.data) return;
    const int64_t at = (first_ + (op_.reverse ? -t : t)) * rows.stride + run;
    prefetch_to_l2(static_cast<const char*>(rows.data) + at * size_of(op_.type));
  }

  // A lane moves one element of B, or of C in the warp's upper half, for every token.
  __device__ __forceinline__ void stage(int64_t pass, Projections& staged) const {
    const int element = threadIdx.x % kPass, upper = threadIdx.x % 32 / kPass;
    PerToken values[1];
    load({upper ? op_.C : op_.B}, group_ * op_.d_state + pass + element,
         pass + element < op_.d_state ? tokens : 0, values);
    __syncwarp();
    store_floats(&staged[element][upper * kTokens], values[0]);
    __syncwarp();
  }

  // The reverse of `stage`, for their gradients. All but the first run of channels add.
  __device__ __forceinline__ void unstage(int64_t pass, const Projections& staged, const Plan& plan,
                                          bool add) const {
    const int element = threadIdx.x % kPass, upper = threadIdx.x % 32 / kPass;
    __syncwarp();
    if (pass + element >= op_.d_state) return;
    const int64_t width = op_.groups * op_.d_state, step = op_.reverse ? -width : width;
    float* to =
        (upper ? plan.C : plan.B)[part] + first_ * width + group_ * op_.d_state + pass + element;
    const float* from = to;
    PerToken values;
    load_floats(&staged[element][upper * kTokens], values);
#pragma unroll
    for (int t = 0; t < kTokens; ++t, advance(from, step)) {
      if (add && t < tokens) values[t] += *from;
    }
#pragma unroll
    for (int t = 0; t < kTokens; ++t, advance(to, step)) {
      if (t < tokens) *to = values[t];
    }
  }

  int64_t number, part, begin, end;
  int tokens;

 private:
  const SelectiveScan& op_;
  int64_t group_, first_;
};

// One channel's chunk, as the recurrence sees it. Tokens past the end have a delta of zero.
struct ChannelChunk {
  PerToken delta, input, y_gradient;  // input is delta * x; y is before the gate

  __device__ __forceinline__ ChannelChunk(const Op& op, const ChunkWarp& warp, int64_t channel) {
    const SelectiveScan& scan = op.scan;
    const int count = warp.tokens_of(channel);
    const int64_t next_run = channel - threadIdx.x % 32 + 32;
    warp.prefetch(scan.dt, scan.x, next_run);
    warp.prefetch(op.gradients.y, scan.z, next_run);
    const float bias = scan.dt_bias && count ? scan.dt_bias[channel] : 0;
    PerToken given[4];
    warp.load({scan.x, scan.dt, scan.z, op.gradients.y}, channel, count, given);
    const auto& [x, dt, z, gradient] = given;
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      const float soft = softplus(dt[t] + bias), gate = silu(z[t]);
      delta[t] = t >= count ? 0 : scan.dt_softplus ? soft : dt[t] + bias;
      input[t] = delta[t] * x[t];
      y_gradient[t] = scan.z.data ? gate * gradient[t] : gradient[t];
    }
  }
};

__global__ void __launch_bounds__(32 * kWarps)
    selective_bwd_chunk_state(const __grid_constant__ Op op, const __grid_constant__ Plan plan) {
  __shared__ alignas(16) Projections all_staged[kWarps];
  Projections& staged = all_staged[threadIdx.x / 32];
  const ChunkWarp warp(op.scan, plan);
  if (warp.number >= plan.chunks) return;
  const int64_t channels = op.scan.channels, d_state = op.scan.d_state;
  for (int64_t run = warp.begin; run < warp.end; run += 32) {
    const int64_t channel = run + threadIdx.x % 32;
    const bool exists = channel < warp.end;
    const ChannelChunk own(op, warp, channel);
    float total = 0;
#pragma unroll
    for (const float delta : own.delta) total += delta;
    if (exists) plan.total_deltas[warp.number * channels + channel] = total;

    const float* A = op.scan.A + (exists ? channel : run) * d_state;
    int64_t at = warp.number * d_state * channels + channel;
    float next_A = A[0];
    for (int64_t n = 0; n < d_state; ++n, at += channels) {
      if (n % kPass == 0 && (run == warp.begin || d_state > kPass)) warp.stage(n, staged);
      const float rate = kLog2E * next_A;
      if (n + 1 < d_state) next_A = A[n + 1];
      PerToken B, C, decay;
      load_floats(staged[n % kPass], B);
      load_floats(staged[n % kPass] + kTokens, C);
      float S = 0, V = 0;
#pragma unroll
      for (int t = 0; t < kTokens; ++t) {
        decay[t] = approx_exp2(rate * own.delta[t]);
        S = fmaf(decay[t], S, own.input[t] * B[t]);
      }
#pragma unroll
      for (int t = kTokens - 1; t >= 0; --t) V = decay[t] * fmaf(own.y_gradient[t], C[t], V);
      if (!exists) continue;
      plan.states[at] = S;
      plan.state_gradients[at] = V;
    }
  }
}

// A thread carries one element of the state forward, or of its gradient backward, and leaves it in
// place of what each chunk adds.
__global__ void __launch_bounds__(kSweepThreads)
    selective_bwd_state_passing(const __grid_constant__ Op op, const __grid_constant__ Plan plan) {
  constexpr int kAhead = 8;  // chunks whose loads are in flight together
  const SelectiveScan& scan = op.scan;
  Coordinates thread{int64_t{blockIdx.x} * kSweepThreads + threadIdx.x};
  const int64_t channel = thread.next(scan.channels), n = thread.next(scan.d_state);
  const bool backward = thread.next(2);
  const int64_t sequence = thread.rest, element = channel * scan.d_state + n;
  if (sequence >= scan.sequences.count) return;
  const float* before = scan.state.before(scan.sequences, sequence);
  const int64_t in_pool = scan.sequences.slot(sequence) * scan.state.row_size + element;
  const SelectiveChunks chunks{scan.sequences};
  const int64_t count = chunks.count_of(sequence), direction = backward ? -1 : 1;
  const int64_t first = chunks.first_of(sequence) + (backward ? count - 1 : 0);
  const float* totals = plan.total_deltas + first * scan.channels + channel;
  float* borders = (backward ? plan.state_gradients : plan.states) + first * scan.state.row_size +
                   n * scan.channels + channel;

  const float rate = kLog2E * scan.A[element];
  float carried = backward ? op.gradients.new_state[in_pool] : before ? before[element] : 0;
  for (int64_t passed = 0; passed < count; passed += kAhead) {
    float total[kAhead] = {}, added[kAhead] = {};
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (passed + i >= count) continue;
      total[i] = totals[(passed + i) * direction * scan.channels];
      added[i] = borders[(passed + i) * direction * scan.state.row_size];
    }
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (passed + i >= count) continue;
      borders[(passed + i) * direction * scan.state.row_size] = carried;
      carried = fmaf(exp2_minus_one(rate * total[i]), carried, carried) + added[i];
    }
  }
  if (backward) op.gradients.state[in_pool] = before ? carried : 0;
}

// Sums over the state's elements, for one channel's chunk.
struct ChannelSums {
  PerToken y = {}, input_gradient = {}, delta_gradient = {};  // the last only through the decays

  // Adds an element that enters the chunk as S, and whose gradient on leaving is V. Returns A's
  // gradient. `projections` holds the tokens' B and C, and `gradients` receives theirs.
  __device__ __forceinline__ float add(const ChannelChunk& own, float A, float S, float V,
                                       const float* projections, float (&gradients)[2 * kTokens]) {
    float B[4], C[4];
    const float rate = kLog2E * A;
    PerToken decay, kept;  // kept is what remains of the state before the token
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      if (t % 4 == 0) load_floats(projections + t, B);
      decay[t] = approx_exp2(rate * own.delta[t]);
      kept[t] = decay[t] * S;
      S = fmaf(own.input[t], B[t % 4], kept[t]);
    }
    __syncwarp();  // so that B is read again rather than kept in registers
    float A_gradient = 0;
#pragma unroll
    for (int t = kTokens - 1; t >= 0; --t) {
      if (t % 4 == 3) {
        load_floats(projections + t - 3, B);
        load_floats(projections + kTokens + t - 3, C);
      }
      S = fmaf(own.input[t], B[t % 4], kept[t]);
      V = fmaf(own.y_gradient[t], C[t % 4], V);
      y[t] = fmaf(S, C[t % 4], y[t]);
      input_gradient[t] = fmaf(V, B[t % 4], input_gradient[t]);
      delta_gradient[t] = fmaf(V * kept[t], A, delta_gradient[t]);
      A_gradient = fmaf(V * kept[t], own.delta[t], A_gradient);
      gradients[t] = V * own.input[t];
      gradients[kTokens + t] = S * own.y_gradient[t];
      V *= decay[t];
    }
    return A_gradient;
  }

  // Writes the gradients of x, dt and z, and the chunk's shares of those of D and dt_bias.
  __device__ __forceinline__ void finish(const Op& op, const Plan& plan, const ChunkWarp& warp,
                                         int64_t channel, const ChannelChunk& own) {
    const SelectiveScan& scan = op.scan;
    const int count = warp.tokens;
    const float skip = scan.D ? scan.D[channel] : 0,
                bias = scan.dt_bias ? scan.dt_bias[channel] : 0;
    PerToken given[4];
    warp.load({scan.x, scan.dt, scan.z, scan.z.data ? op.gradients.y : Rows{}}, channel, count,
              given);
    auto& [x, dt, z, gradient] = given;  // the first three become their gradients
    float D_gradient = 0, bias_gradient = 0;
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      const float soft = sigmoid(dt[t] + bias), slope = t >= count         ? 0
                                                        : scan.dt_softplus ? soft
                                                                           : 1;
      bias_gradient += dt[t] = slope * fmaf(input_gradient[t], x[t], delta_gradient[t]);
      D_gradient = fmaf(own.y_gradient[t], x[t], D_gradient);
      y[t] = fmaf(skip, x[t], y[t]);
      x[t] = fmaf(input_gradient[t], own.delta[t], skip * own.y_gradient[t]);
    }
    warp.store(op.gradients.x, channel, x);
    warp.store(op.gradients.dt, channel, dt);
    if (scan.D) plan.D[warp.number][channel] = D_gradient;
    if (scan.dt_bias) plan.dt_bias[warp.number][channel] = bias_gradient;
    if (!scan.z.data) return;

#pragma unroll
    for (int t = 0; t < kTokens; ++t) z[t] = gate_gradient(gradient[t], y[t], z[t]);
    warp.store(op.gradients.z, channel, z);
  }
};

__global__ void __launch_bounds__(32 * kWarps)
    selective_bwd_chunk_scan(const __grid_constant__ Op op, const __grid_constant__ Plan plan) {
  __shared__ alignas(16) Projections all_staged[kWarps][2];
  auto& [staged, staged_gradients] = all_staged[threadIdx.x / 32];
  const ChunkWarp warp(op.scan, plan);
  if (warp.number >= plan.chunks) return;
  const int64_t channels = op.scan.channels, d_state = op.scan.d_state;
  const int lane = threadIdx.x % 32;
  for (int64_t run = warp.begin; run < warp.end; run += 32) {
    const int64_t channel = run + lane;
    const bool exists = channel < warp.end;
    const float* A = op.scan.A + channel * d_state;
    int64_t at = warp.number * d_state * channels + channel;
    const auto fetch = [&](int64_t n, int64_t border) {
      return exists && n < d_state ? float3{A[n], plan.states[border], plan.state_gradients[border]}
                                   : float3{};
    };
    float3 next = fetch(0, at);
    if (const int n = lane % kPass; n < d_state) {
      prefetch_to_l2((lane < kPass ? plan.states : plan.state_gradients) + at - lane +
                     n * channels);
    }
    const ChannelChunk own(op, warp, channel);
    ChannelSums sums;
    for (int64_t pass = 0; pass < d_state; pass += kPass) {
      if (run == warp.begin || d_state > kPass) warp.stage(pass, staged);
      const int elements = min(d_state - pass, int64_t{kPass});
#pragma unroll 1
      for (int e = 0; e < elements; ++e, at += channels) {
        const float3 now = next;
        next = fetch(pass + e + 1, at + channels);
        float gradients[2 * kTokens];
        const float A_gradient = sums.add(own, now.x, now.y, now.z, staged[e], gradients);
        if (exists) plan.states[at] = A_gradient;
        warp_reduce_scatter<1>(gradients);
        staged_gradients[e][lane] = gradients[0];
      }
      warp.unstage(pass, staged_gradients, plan, run > warp.begin);
      __syncwarp();
    }
    if (exists) sums.finish(op, plan, warp, channel, own);
  }
}

}  // namespace

void run(const Op& op, const Resources& resources) {
  constexpr int kWarpsToFill = 96;  // for each SM; a guess, for about eight waves
  const SelectiveScan& scan = op.scan;
  const Context& context = resources.context;
  const int64_t chunks = SelectiveChunks{scan.sequences}.numbers(), size = scan.state.row_size;
  const int64_t projected = scan.sequences.tokens * scan.groups * scan.d_state;
  const int64_t runs = ceil_div(scan.channels / scan.groups, 32);
  const int64_t wanted = ceil_div(kWarpsToFill * context.device().sm_count,
                                  std::max<int64_t>(chunks * scan.groups, 1));
  const int64_t parts = ceil_div(runs, ceil_div(runs, wanted));
  const Plan plan = {chunks,
                     parts,
                     resources.borrow<float>(chunks * size),
                     resources.borrow<float>(chunks * size),
                     resources.borrow<float>(chunks * scan.channels),
                     PartialSums::of(op.gradients.B, projected, parts, resources),
                     PartialSums::of(op.gradients.C, projected, parts, resources),
                     PartialSums::of(op.gradients.D, scan.channels, chunks, resources),
                     PartialSums::of(op.gradients.dt_bias, scan.channels, chunks, resources)};

  const int64_t blocks = ceil_div(chunks * scan.groups * parts, kWarps);
  launch(selective_bwd_chunk_state, blocks, 32 * kWarps, 0, context, op, plan);
  launch(selective_bwd_state_passing, ceil_div(2 * scan.sequences.count * size, kSweepThreads),
         kSweepThreads, 0, context, op, plan);
  launch(selective_bwd_chunk_scan, blocks, 32 * kWarps, 0, context, op, plan);
  reduce({op.gradients.A, plan.states, size, chunks}, context, scan.d_state);
  for (const PartialSums& sums : {plan.B, plan.C, plan.D, plan.dt_bias}) reduce(sums, context);
}

}  // namespace ssmrt::cuda::backward
