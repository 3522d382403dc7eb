// SelectiveScan, for every size and type.
//
// A block owns 32 channels of one sequence, a lane to a channel, and each of its four warps four
// elements of the state, in registers. Tokens pass in stretches of 16: each thread prepares four of
// them for its channel while the next stretch's loads are in flight, all warps run the recurrence,
// and their partial outputs meet in shared memory. A state of more than 16 takes a pass for
// each 16. The exponentials bound it.
#include "cuda/elementary.cuh"
#include "cuda/kernels.h"
#include "cuda/launch.cuh"

namespace ssmrt::cuda {
namespace {

constexpr int kWarps = 4, kStretch = 4 * kWarps, kPass = 4 * kWarps;

struct Staged {
  // [w][lane] holds the four tokens that warp w prepared.
  float4 delta[kWarps][32], input[kWarps][32];
  float B[kStretch][kPass], C[kStretch][kPass];
  float4 partial[kWarps][kWarps][32];  // by the warp that computed it, first
};

// One column of a per-token input, in the order of the scan.
template <class T>
struct Column {
  const T* first;
  int64_t stride;

  __device__ __forceinline__ Column(const Rows& rows, int64_t token, int64_t column, bool reverse)
      : first(rows.row<T>(token) + column), stride(reverse ? -rows.stride : rows.stride) {}

  // Tokens `at` and the following ones, as far as `left` of them exist; the rest are zero.
  template <int kCount>
  __device__ __forceinline__ void fetch(T (&values)[kCount], int64_t at, int left) const {
    const T* from = first + at * stride;
#pragma unroll
    for (int i = 0; i < kCount; ++i, from += stride) values[i] = i < left ? *from : T{};
  }
};

// Runs a thread's four elements of the state through the staged tokens.
template <class T>
__device__ __forceinline__ void recur(Staged& staged, int tokens, const float (&rate)[4],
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
        if constexpr (std::is_same_v<T, float>) {
          S[e] = fmaf(input[i], B[e], fmaf(exp2_minus_one(delta[i] * rate[e]), S[e], S[e]));
        } else {
          S[e] = fmaf(approx_exp2(delta[i] * rate[e]), S[e], input[i] * B[e]);
        }
        y[i] = fmaf(S[e], C[e], y[i]);
      }
    }
    store_floats(&staged.partial[warp][quad][lane].x, y);
  };
  if (sizeof(T) == 2 && tokens == kStretch) {
#pragma unroll
    for (int quad = 0; quad < kWarps; ++quad) four_tokens(quad);
  } else {
#pragma unroll 1
    for (int quad = 0; 4 * quad < tokens; ++quad) four_tokens(quad);
  }
}

template <class T>
__global__ void __launch_bounds__(32 * kWarps, 5)
    selective_scan(const __grid_constant__ SelectiveScan op, unsigned per_group) {
  __shared__ Staged staged;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, d_state = op.d_state;
  const unsigned slices = (per_group + 31) / 32, width = slices * op.groups;
  const unsigned sequence = blockIdx.x / width, group = blockIdx.x % width / slices;
  const unsigned within = blockIdx.x % width % slices * 32 + lane;
  const bool exists = within < per_group;  // other lanes repeat the last channel, and store nothing
  const int64_t channel = int64_t{group} * per_group + min(within, per_group - 1);
  const int64_t length = op.sequences.length(sequence);
  const int64_t first = op.sequences.begin(sequence) + (op.reverse ? length - 1 : 0);

  // Of B and C a thread fetches one element of two tokens.
  const int element = threadIdx.x % kPass, pair = threadIdx.x / kPass * 2;
  const Column<T> xs(op.x, first, channel, op.reverse), dts(op.dt, first, channel, op.reverse);
  const Column<T> zs(op.z, first, channel, op.reverse);
  const auto tokens_from = [&](int64_t at) { return int(min(length - at, int64_t{kStretch})); };
  T next_x[4], next_dt[4], z[4], next_B[2], next_C[2];
  const auto fetch_inputs = [&](int64_t at) {
    xs.fetch(next_x, at + 4 * warp, tokens_from(at) - 4 * warp);
    dts.fetch(next_dt, at + 4 * warp, tokens_from(at) - 4 * warp);
  };
  const auto fetch_projections = [&](int64_t at, int pass) {
    const int64_t column = group * op.d_state + pass + element;
    const int left = pass + element < d_state ? tokens_from(at) - pair : 0;
    Column<T>(op.B, first, column, op.reverse).fetch(next_B, at + pair, left);
    Column<T>(op.C, first, column, op.reverse).fetch(next_C, at + pair, left);
  };
  fetch_inputs(0);
  fetch_projections(0, 0);

  const float dt_bias = op.dt_bias ? op.dt_bias[channel] : 0, skip = op.D ? op.D[channel] : 0;
  const float* from = op.state.before(op.sequences, sequence);
  float* to = op.state.after(op.sequences, sequence);
  const bool one_pass = d_state <= kPass;
  float S[4], rate[4];
  int64_t at = 0;
  do {  // once even without tokens, to write the state
    const int tokens = tokens_from(at), own = tokens - 4 * warp;
    float delta[4], input[4], y[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float dt = to_float(next_dt[i]) + dt_bias, x = to_float(next_x[i]);
      delta[i] = i < own ? (op.dt_softplus ? softplus(dt) : dt) : 0;
      input[i] = delta[i] * x;
      y[i] = skip * x;
    }
    store_floats(&staged.delta[warp][lane].x, delta);
    store_floats(&staged.input[warp][lane].x, input);
    fetch_inputs(at + kStretch);
    if (op.z.data) zs.fetch(z, at + 4 * warp, own);

#pragma unroll 1
    for (int pass = 0; pass < d_state; pass += kPass) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        staged.B[pair + i][element] = to_float(next_B[i]);
        staged.C[pair + i][element] = to_float(next_C[i]);
      }
      const bool last_pass = pass + kPass >= d_state;
      fetch_projections(last_pass ? at + kStretch : at, last_pass ? 0 : pass + kPass);
      const int n = pass + 4 * warp;
      if (at == 0 || !one_pass) {
        const float* state = at ? to : from;
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          const bool wanted = exists && n + e < d_state;
          rate[e] = wanted ? kLog2E * op.A[channel * d_state + n + e] : 0;
          S[e] = wanted && state ? state[channel * d_state + n + e] : 0;
        }
      }
      __syncthreads();
      recur<T>(staged, tokens, rate, S);
      if (at + kStretch >= length || !one_pass) {
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          if (exists && n + e < d_state) to[channel * d_state + n + e] = S[e];
        }
      }
      __syncthreads();
      if (own > 0) {
#pragma unroll
        for (int source = 0; source < kWarps; ++source) {
          float partial[4];
          load_floats(&staged.partial[source][warp][lane].x, partial);
#pragma unroll
          for (int i = 0; i < 4; ++i) y[i] += partial[i];
        }
      }
    }

    const int64_t stride = op.reverse ? -op.channels : op.channels;
    T* out = static_cast<T*>(op.y) + first * op.channels + channel + (at + 4 * warp) * stride;
#pragma unroll
    for (int i = 0; i < 4; ++i, out += stride) {
      if (op.z.data) y[i] *= silu(to_float(z[i]));
      if (exists && i < own) *out = from_float<T>(y[i]);
    }
    at += kStretch;
  } while (at < length);
}

}  // namespace

void run(const SelectiveScan& op, const Context& context) {
  const int64_t per_group = op.channels / op.groups;
  with_type(op.type, [&](auto type) {
    launch(selective_scan<decltype(type)>, op.sequences.count * op.groups * ceil_div(per_group, 32),
           32 * kWarps, 0, context, op, static_cast<unsigned>(per_group));
  });
}

}  // namespace ssmrt::cuda
