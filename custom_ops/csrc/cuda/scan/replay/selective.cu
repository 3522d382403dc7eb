// Mamba-1 on a ring.
//
// A block owns 32 channels of one sequence, and eight lanes lie across each channel's state, with
// two elements each. A larger state takes a pass for each 16 elements. The warps first stage the
// ring's entries and the new tokens in shared memory. The exponentials bound a large batch.
#include "cuda/arch/math.cuh"
#include "cuda/arch/pdl.cuh"
#include "cuda/scan/replay/kernels.h"
#include "cuda/scan/replay/state_tile.cuh"

namespace ssmrt::cuda::replay {
namespace {

constexpr int kChannels = 32, kLanes = 8, kPass = 2 * kLanes;

// An entry has B as its key, x times the time step as its value, and the time step as its gate.
// B for every entry and C for every token follow these in shared memory.
struct Staged {
  float steps[kRingEntries][kChannels], values[kRingEntries][kChannels];
  float sums[kRingTokens][kChannels], factors[kRingTokens][kChannels];
};

template <class T>
__global__ void __launch_bounds__(32 * kWarps)
    selective_replay(const __grid_constant__ Replay<SelectiveScan> problem, unsigned per_group) {
  const SelectiveScan& op = problem.op;
  const Ring& ring = problem.ring;
  const unsigned slices = (per_group + kChannels - 1) / kChannels, width = slices * op.groups;
  const int group = blockIdx.x % width / slices, within = blockIdx.x % width % slices * kChannels;
  const RingCursor cursor = cursor_of(ring, blockIdx.x / width);
  if (cursor.is_idle()) return pdl_wait();
  const int held = cursor.held, length = cursor.length, d_state = op.d_state;
  const int first = group * per_group + within, count = min(per_group - within, kChannels);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, own = threadIdx.x / kLanes;
  Staged& staged = *reinterpret_cast<Staged*>(shared_memory());
  float *const B = reinterpret_cast<float*>(&staged + 1), *const C = B + kRingEntries * d_state;

  const float* const before = cursor.before(op.state);
  const int64_t row = int64_t{first + own} * d_state;
  float S[2], rates[2];
  const auto element = [&](int pass, int e) { return pass + e * kLanes + threadIdx.x % kLanes; };
  const auto load_state = [&](int pass) {
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const bool exists = own < count && element(pass, e) < d_state;
      rates[e] = exists ? op.A[row + element(pass, e)] : 0;
      S[e] = exists && before ? before[row + element(pass, e)] : 0;
    }
  };
  load_state(0);
  const int channel = first + min(lane, count - 1);  // the one that this lane stages
  const float dt_bias = op.dt_bias ? op.dt_bias[channel] : 0, skip = op.D ? op.D[channel] : 0;
  if (warp < held) {
    fetch_floats<kChannels>(staged.steps[warp], ring.entry(cursor, ring.gates, 0, warp) + first,
                            count);
    fetch_floats<kChannels>(staged.values[warp], ring.entry(cursor, ring.values, 0, warp) + first,
                            count);
    const float* key = ring.entry(cursor, ring.keys, group, warp);
    for (int n = lane; n < d_state; n += 32) B[warp * d_state + n] = key[n];
  }
  cp_async_commit();

  pdl_wait();
  pdl_launch_dependents();
  const int own_token = kWarps - 1 - warp;
  if (const int t = own_token, i = held + t, token = cursor.token + t; t < length) {
    const T x = op.x.row<T>(token)[channel], dt = op.dt.row<T>(token)[channel];
    const T z = op.z.data ? op.z.row<T>(token)[channel] : T{};
    for (int n = lane; n < d_state; n += 32) {
      const T b = op.B.row<T>(token)[group * d_state + n],
              c = op.C.row<T>(token)[group * d_state + n];
      B[i * d_state + n] = to_float(b), C[t * d_state + n] = to_float(c);
      if (cursor.keeps(t) && within == 0) ring.entry(cursor, ring.keys, group, i)[n] = to_float(b);
    }
    const float raw = to_float(dt) + dt_bias, step = op.dt_softplus ? softplus(raw) : raw;
    staged.steps[i][lane] = step;
    staged.values[i][lane] = step * to_float(x);
    staged.sums[t][lane] = skip * to_float(x);
    staged.factors[t][lane] = op.z.data ? silu(to_float(z)) : 1.0f;
    if (cursor.keeps(t) && lane < count) {
      ring.entry(cursor, ring.gates, 0, i)[channel] = step;
      ring.entry(cursor, ring.values, 0, i)[channel] = step * to_float(x);
    }
  }
  cp_async_wait();
  __syncthreads();

#pragma unroll 1
  for (int pass = 0; pass < d_state; pass += kPass) {
    if (pass > 0) load_state(pass);
#pragma unroll 1
    for (int i = 0, t = -held; t < length; ++i, ++t) {
      const float step = kLog2E * staged.steps[i][own], value = staged.values[i][own];
      float sum = 0;
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const int n = element(pass, e);
        if (n >= d_state) break;
        S[e] = fmaf(value, B[i * d_state + n], fmaf(exp2_minus_one(step * rates[e]), S[e], S[e]));
        if (t >= 0) sum = fmaf(S[e], C[t * d_state + n], sum);
        if (cursor.writes_after(t) && own < count) cursor.after(op.state)[row + n] = S[e];
      }
      if (t < 0) continue;
      sum = warp_sum(sum, kLanes);
      if (threadIdx.x % kLanes == 0) staged.sums[t][own] += sum;
    }
  }
  __syncthreads();
  if (const int t = own_token; t < length && lane < count) {
    static_cast<T*>(op.y)[(cursor.token + t) * op.channels + channel] =
        from_float<T>(staged.sums[t][lane] * staged.factors[t][lane]);
  }
}

}  // namespace

void run_tokens(const Replay<SelectiveScan>& problem, const Context& context) {
  const SelectiveScan& op = problem.op;
  const int64_t per_group = op.channels / op.groups;
  const size_t shared = sizeof(Staged) + (kRingEntries + kRingTokens) * op.d_state * sizeof(float);
  with_type(op.type, [&](auto type) {
    launch_pdl(selective_replay<decltype(type)>,
               problem.ring.count * op.groups * ceil_div(per_group, kChannels), 32 * kWarps, shared,
               context, problem, static_cast<unsigned>(per_group));
  });
}

}  // namespace ssmrt::cuda::replay
