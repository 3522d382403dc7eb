// The selective scan for every size, type and alignment, with each group written apart.
//
// A block owns 32 channels of one sequence, with a lane for each. Each of its four warps keeps four
// elements of the state in registers. Tokens go in chunks of 16: each thread discretises four of
// them while the next chunk's loads are in flight, all warps run the recurrence, and their partial
// outputs are summed through shared memory. A larger state takes a pass for each 16 elements. The
// throughput of the exponentials bounds the kernel.
#pragma once

#include "cuda/runtime/launch.cuh"
#include "cuda/scan/selective/arithmetic.cuh"
#include "ops/directional_scan.h"

namespace ssmrt::cuda::selective {

inline constexpr int kWarps = 4, kChunk = 4 * kWarps, kPass = 4 * kWarps;

struct Staged {
  // [w][lane] holds the four tokens that warp w prepared.
  float4 delta[kWarps][32], input[kWarps][32];
  float B[kChunk][kPass], C[kChunk][kPass];
  float4 partial[kWarps][kWarps][32];  // by the warp that computed it, first
};

// Runs a thread's four elements of the state through the staged tokens.
template <class T>
__device__ __forceinline__ void scan_chunk(Staged& staged, int tokens, const float (&rate)[4],
                                           float (&S)[4]) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const auto four_tokens = [&](int quad) {
    float delta[4], input[4], y[4] = {};
    load_floats(&staged.delta[quad][lane].x, delta);
    load_floats(&staged.input[quad][lane].x, input);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float B[4], C[4];
      load_floats(&staged.B[4 * quad + i][4 * warp], B);
      load_floats(&staged.C[4 * quad + i][4 * warp], C);
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        S[e] = Decay<T>::of(delta[i] * rate[e]).step(S[e], input[i] * B[e]);
        y[i] = fmaf(S[e], C[e], y[i]);
      }
    }
    store_floats(&staged.partial[warp][quad][lane].x, y);
  };
#pragma unroll 1
  for (int quad = 0; 4 * quad < tokens; quad += 2) {
    four_tokens(quad);
    four_tokens(quad + 1);
  }
}

// Takes the sequences of up to `longest` tokens. Between chunks, a state of several passes lies in
// `states`, which is the op's own pool if it has one.
template <class T>
__global__ void __launch_bounds__(32 * kWarps, 4)
    general_scan(const __grid_constant__ DirectionalScan op, State states, int64_t longest) {
  __shared__ Staged staged;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const unsigned slices = ceil_div(op.width, 32), across = slices * op.groups;
  const unsigned sequence = blockIdx.x / across, group = blockIdx.x % across / slices;
  // Lanes past the last channel repeat it, and store nothing.
  const int64_t wanted = blockIdx.x % across % slices * int64_t{32} + lane;
  const int64_t within = min(wanted, op.width - 1), channel = group * op.width + within;
  const int64_t d_state = op.d_state, length = op.sequences.length(sequence);
  const bool exists = wanted == within, has_passes = d_state > kPass;
  if (length > longest) return;
  const Walk walk = op.directions.walk(group, op.sequences.begin(sequence), length);

  // Loads past the end repeat the last token, which a delta of zero then leaves without effect.
  const auto token_at = [&](int64_t position) { return walk.token(min(position, length - 1)); };
  T next_x[4] = {}, next_dt[4] = {}, next_B[2] = {}, next_C[2] = {};
  int64_t next_tokens[4];
  const auto fetch_inputs = [&](int64_t at) {
#pragma unroll
    for (int i = 0; i < 4; ++i) next_tokens[i] = token_at(at + 4 * warp + i);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      next_x[i] = op.x.row<T>(next_tokens[i])[op.x_column(group) + within];
    if (!op.dt_weight) {
#pragma unroll
      for (int i = 0; i < 4; ++i) next_dt[i] = op.dt.row<T>(next_tokens[i])[channel];
    }
  };
  const auto project_dt = [&](float (&dt)[4]) {
#pragma unroll 1
    for (int64_t r = 0; r < op.dt_rank; ++r) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        dt[i] += op.dt_weight[channel * op.dt_rank + r] *
                 to_float(op.dt.row<T>(next_tokens[i])[group * op.dt_rank + r]);
      }
    }
  };
  // Of B and C a thread takes one element of two tokens.
  const int element = threadIdx.x % kPass, pair = threadIdx.x / kPass * 2;
  const auto fetch_projections = [&](int64_t at, int64_t pass) {
    const int64_t n = group * d_state + min(pass + element, d_state - 1);
    const int64_t tokens[] = {token_at(at + pair), token_at(at + pair + 1)};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      next_B[i] = op.B.row<T>(tokens[i])[n];
      next_C[i] = op.C.row<T>(tokens[i])[n];
    }
  };
  if (length > 0) {
    fetch_inputs(0);
    fetch_projections(0, 0);
  }

  float S[4], rate[4];
  float* const after = states.out ? states.after(op.sequences, sequence) : nullptr;
  const auto load_state = [&](const float* state, int64_t n) {
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      const bool is_real = exists && n + e < d_state;
      rate[e] = is_real ? kLog2E * op.A[channel * d_state + n + e] : 0;
      S[e] = is_real && state ? state[channel * d_state + n + e] : 0;
    }
  };
  const auto store_state = [&](int64_t n) {
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      if (after && exists && n + e < d_state) after[channel * d_state + n + e] = S[e];
    }
  };
  for (int64_t pass = 0; pass < d_state; pass += kPass) {
    load_state(states.before(op.sequences, sequence), pass + 4 * warp);
    if (has_passes) store_state(pass + 4 * warp);
  }

  const float dt_bias = op.dt_bias ? op.dt_bias[channel] : 0, skip = op.D ? op.D[channel] : 0;
  for (int64_t at = 0; at < length; at += kChunk) {
    const int tokens = min(length - at, int64_t{kChunk}), own = tokens - 4 * warp;
    float delta[4], input[4], y[4];
    T z[4] = {};
    int64_t places[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) delta[i] = to_float(next_dt[i]) + dt_bias;
    project_dt(delta);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float soft = softplus(delta[i]);
      delta[i] = i >= own ? 0 : op.dt_softplus ? soft : delta[i];
      places[i] = next_tokens[i] * op.channels + channel;
      input[i] = delta[i] * to_float(next_x[i]);
      y[i] = skip * to_float(next_x[i]);
      if (op.z.data) z[i] = op.z.row<T>(next_tokens[i])[channel];
    }
    store_floats(&staged.delta[warp][lane].x, delta);
    store_floats(&staged.input[warp][lane].x, input);
    fetch_inputs(at + kChunk);

    for (int64_t pass = 0; pass < d_state; pass += kPass) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        staged.B[pair + i][element] = pass + element < d_state ? to_float(next_B[i]) : 0;
        staged.C[pair + i][element] = pass + element < d_state ? to_float(next_C[i]) : 0;
      }
      const bool is_last = pass + kPass >= d_state;
      fetch_projections(is_last ? at + kChunk : at, is_last ? 0 : pass + kPass);
      if (has_passes) load_state(after, pass + 4 * warp);
      __syncthreads();
      scan_chunk<T>(staged, tokens, rate, S);
      if (has_passes) store_state(pass + 4 * warp);
      __syncthreads();
      if (own <= 0) continue;
#pragma unroll
      for (int source = 0; source < kWarps; ++source) {
        float partial[4];
        load_floats(&staged.partial[source][warp][lane].x, partial);
#pragma unroll
        for (int i = 0; i < 4; ++i) y[i] += partial[i];
      }
    }

#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (!exists || i >= own) continue;
      static_cast<T*>(op.y)[places[i]] =
          from_float<T>(op.z.data ? y[i] * silu(to_float(z[i])) : y[i]);
    }
  }
  if (!has_passes) store_state(4 * warp);
}

inline void run_general(const DirectionalScan& op, int64_t longest, const Context& context) {
  State states = op.state;
  if (!states.out && op.d_state > kPass) {
    states.row_size = op.channels * op.d_state;
    states.out = context.scratch<float>(op.sequences.count * states.row_size);
  }
  with_type(op.type, [&](auto type) {
    launch(general_scan<decltype(type)>, op.sequences.count * op.groups * ceil_div(op.width, 32),
           32 * kWarps, 0, context, op, states, longest);
  });
}

}  // namespace ssmrt::cuda::selective
