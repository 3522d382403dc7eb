// SelectiveScan, the Mamba-1 scan, for every size and type.
//
// A block owns 32 channels of one sequence, with a lane for each. Each of its four warps keeps four
// elements of the state in registers. Tokens go in chunks of 16: each thread discretises four of
// them while the next chunk's loads are in flight, all warps run the recurrence, and their partial
// outputs are summed through shared memory. A larger state takes a pass for each 16 elements. The
// throughput of the exponentials bounds the kernel.
#include <algorithm>

#include "cuda/arch/math.cuh"
#include "cuda/kernels.h"
#include "cuda/runtime/launch.cuh"

namespace ssmrt::cuda {
namespace {

constexpr int kWarps = 4, kChunk = 4 * kWarps, kPass = 4 * kWarps;

struct Staged {
  // [w][lane] holds the four tokens that warp w prepared.
  float4 delta[kWarps][32], input[kWarps][32];
  float B[kChunk][kPass], C[kChunk][kPass];
  float4 partial[kWarps][kWarps][32];  // by the warp that computed it, first
};

// One column of a per-token tensor, indexed by position in the scan.
template <class T, class Index>
struct Column {
  T* first;
  Index step;  // in bytes

  __device__ __forceinline__ Column(T* data, int64_t stride, int64_t token, bool reverse)
      : first(data + token * stride), step((reverse ? -stride : stride) * int64_t{sizeof(T)}) {}

  __device__ __forceinline__ T& operator[](Index at) const {
    using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
    return *reinterpret_cast<T*>(reinterpret_cast<Byte*>(first) + int64_t{at} * step);
  }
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
#pragma unroll 1
  for (int quad = 0; 4 * quad < tokens; quad += 2) {
    four_tokens(quad);
    four_tokens(quad + 1);
  }
}

// kSmall: the state takes one pass, and lengths and strides fit in 32 bits.
// `vectors`: A and the state can move 16 bytes at a time.
template <class T, bool kSmall>
__global__ void __launch_bounds__(32 * kWarps, kSmall ? 5 : 4)
    selective_scan(const __grid_constant__ SelectiveScan op, unsigned per_group, bool vectors) {
  using Index = std::conditional_t<kSmall, int, int64_t>;
  __shared__ Staged staged;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, d_state = op.d_state;
  const unsigned slices = (per_group + 31) / 32, width = slices * op.groups;
  const unsigned sequence = blockIdx.x / width, group = blockIdx.x % width / slices;
  const unsigned within = blockIdx.x % width % slices * 32 + lane;
  const bool exists = within < per_group;  // other lanes repeat the last channel, and store nothing
  const int64_t channel = int64_t{group} * per_group + min(within, per_group - 1);
  const Index length = op.sequences.length(sequence);
  const int64_t first = op.sequences.begin(sequence) + (op.reverse ? length - 1 : 0);
  const auto column = [&](const Rows& rows, int64_t at) {
    return Column<const T, Index>(rows.row<T>(0) + at, rows.stride, first, op.reverse);
  };

  // Loads past the end repeat the last token, which a delta of zero then leaves without effect.
  T next_x[4] = {}, next_dt[4] = {}, next_B[2] = {}, next_C[2] = {};
  const auto fetch = [&](auto& values, const Column<const T, Index>& from, Index at) {
#pragma unroll
    for (int i = 0; i < sizeof(values) / sizeof(T); ++i) values[i] = from[min(at + i, length - 1)];
  };
  const auto xs = column(op.x, channel), dts = column(op.dt, channel), zs = column(op.z, channel);
  const auto fetch_inputs = [&](Index at) {
    fetch(next_x, xs, at + 4 * warp);
    fetch(next_dt, dts, at + 4 * warp);
  };
  // Of B and C a thread takes one element of two tokens.
  const int element = threadIdx.x % kPass, pair = threadIdx.x / kPass * 2;
  const auto fetch_projections = [&](Index at, int pass) {
    const int64_t n = group * op.d_state + min(pass + element, d_state - 1);
    fetch(next_B, column(op.B, n), at + pair);
    fetch(next_C, column(op.C, n), at + pair);
  };
  if (length > 0) {
    fetch_inputs(0);
    fetch_projections(0, 0);
  }

  float S[4], rate[4];
  const auto load_state = [&](const float* state, int n) {
    if (vectors && exists && n < d_state && state) {
      load_floats(op.A + channel * d_state + n, rate);
      load_floats(state + channel * d_state + n, S);
#pragma unroll
      for (float& r : rate) r *= kLog2E;
      return;
    }
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      const bool wanted = exists && n + e < d_state;
      rate[e] = wanted ? kLog2E * op.A[channel * d_state + n + e] : 0;
      S[e] = wanted && state ? state[channel * d_state + n + e] : 0;
    }
  };
  const auto store_state = [&](int n) {
    float* state = op.state.after(op.sequences, sequence);
    if (vectors && exists && n < d_state) return store_floats(state + channel * d_state + n, S);
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      if (exists && n + e < d_state) state[channel * d_state + n + e] = S[e];
    }
  };
  // With several passes, the state goes through its output between chunks.
  for (int pass = 0; pass < (kSmall ? 1 : d_state); pass += kPass) {
    load_state(op.state.before(op.sequences, sequence), pass + 4 * warp);
    if (!kSmall) store_state(pass + 4 * warp);
  }

  const float dt_bias = op.dt_bias ? op.dt_bias[channel] : 0, skip = op.D ? op.D[channel] : 0;
  const Column<T, Index> ys(static_cast<T*>(op.y) + channel, op.channels, first, op.reverse);
  for (Index at = 0; at < length; at += kChunk) {
    const int tokens = min(length - at, Index{kChunk}), own = tokens - 4 * warp;
    float delta[4], input[4], y[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) delta[i] = to_float(next_dt[i]) + dt_bias;
    if (op.dt_softplus) {
#pragma unroll
      for (float& dt : delta) dt = softplus(dt);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i >= own) delta[i] = 0;
      input[i] = delta[i] * to_float(next_x[i]);
      y[i] = skip * to_float(next_x[i]);
    }
    store_floats(&staged.delta[warp][lane].x, delta);
    store_floats(&staged.input[warp][lane].x, input);
    fetch_inputs(at + kChunk);
    T z[4] = {};
    if (op.z.data) fetch(z, zs, at + 4 * warp);

    for (int pass = 0; pass < (kSmall ? 1 : d_state); pass += kPass) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        staged.B[pair + i][element] = pass + element < d_state ? to_float(next_B[i]) : 0;
        staged.C[pair + i][element] = pass + element < d_state ? to_float(next_C[i]) : 0;
      }
      const bool last_pass = kSmall || pass + kPass >= d_state;
      fetch_projections(last_pass ? at + kChunk : at, last_pass ? 0 : pass + kPass);
      if (!kSmall) load_state(op.state.after(op.sequences, sequence), pass + 4 * warp);
      __syncthreads();
      scan_chunk<T>(staged, tokens, rate, S);
      if (!kSmall) store_state(pass + 4 * warp);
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

    if (op.z.data) {
#pragma unroll
      for (int i = 0; i < 4; ++i) y[i] *= silu(to_float(z[i]));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (exists && i < own) ys[at + 4 * warp + i] = from_float<T>(y[i]);
    }
  }
  if (kSmall) store_state(4 * warp);
}

std::optional<Declined> small_declines(const SelectiveScan& op, const Context&) {
  const int64_t largest = std::max(
      {op.sequences.max_length, op.x.stride, op.dt.stride, op.z.stride, op.B.stride, op.C.stride});
  if (op.d_state > kPass || largest > INT32_MAX / 8) return Declined::kTooLarge;
  return std::nullopt;
}

template <bool kSmall>
void run_scan(const SelectiveScan& op, const Context& context) {
  const int64_t per_group = op.channels / op.groups;
  with_type(op.type, [&](auto type) {
    launch(selective_scan<decltype(type), kSmall>,
           op.sequences.count * op.groups * ceil_div(per_group, 32), 32 * kWarps, 0, context, op,
           static_cast<unsigned>(per_group),
           op.d_state % 4 == 0 && aligned(16, op.A, op.state.in, op.state.out));
  });
}

constexpr Candidate<SelectiveScan, Context> kCandidates[] = {
    {"one_pass", run_scan<true>, small_declines},
    {"general", run_scan<false>},
};

}  // namespace

void run(const SelectiveScan& op, const Context& context) { run_best(kCandidates, op, context); }

}  // namespace ssmrt::cuda
