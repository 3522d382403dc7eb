// The gated delta rule token by token, in fp32.
//
// Rows of the state never mix, so 8 or 16 lanes own one row and keep it in registers, 16 elements
// each. A token reads the decayed row with its key and its query together, so it needs one round
// of shuffles. Memory bandwidth bounds a decode step, and that round's latency a long sequence.
#include "cuda/arch/pdl.cuh"
#include "cuda/arch/warp_reduce.cuh"
#include "cuda/scan/delta/gates.cuh"
#include "cuda/scan/delta/kernels.h"

namespace ssmrt::cuda::delta {
namespace {

constexpr int kThreads = 128, kVectors = 4, kWidth = 4;
constexpr int kBlocksPerSm = 4;
constexpr int kPrefetchTokens = 8;  // how far ahead inputs are brought into L2

struct RecurrentPlan {
  Lengths lengths;
  int slices;  // blocks across a head
  bool is_one_wave;
};

// One lane's share of a token's inputs, as stored. Columns past the end are zeros.
template <class T>
struct Token {
  Vector<T, kWidth> q[kVectors], k[kVectors];
  T v, g, beta;
};

template <class T, int kLanes, bool kByChannel>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    delta_recurrent(const __grid_constant__ GatedDeltaRule op, RecurrentPlan plan) {
  // With more waves, the next kernel's blocks would take the SMs that our last blocks need.
  if (plan.is_one_wave) pdl_launch_dependents();
  const unsigned heads = op.heads, width = heads * plan.slices, sequence = blockIdx.x / width;
  const int head = blockIdx.x % width / plan.slices, slice = blockIdx.x % width % plan.slices;
  const int64_t begin = op.sequences.begin(sequence), length = op.sequences.length(sequence);
  if (!plan.lengths.has(length)) return pdl_wait();

  // Threads past the last row repeat it, so that whole warps can shuffle. They store nothing.
  const int key_dim = op.key_dim, own_row = (slice * kThreads + threadIdx.x) / kLanes;
  const int row = min(own_row, static_cast<int>(op.value_dim) - 1), lane = threadIdx.x % kLanes;
  const int64_t key_column = head / (heads / static_cast<unsigned>(op.key_heads)) * op.key_dim;
  const int64_t value_column = head * op.value_dim + row;
  // Calls visit(i, column) for each of this lane's vectors that lies in the row.
  const auto each_vector = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int column = (i * kLanes + lane) * kWidth;
      if (column < key_dim) visit(i, column);
    }
  };
  const auto load = [&](int64_t token) {
    Token<T> in = {};
    each_vector([&](int i, int column) {
      in.q[i] = Vector<T, kWidth>::load(op.q.row<T>(token) + key_column + column);
      in.k[i] = Vector<T, kWidth>::load(op.k.row<T>(token) + key_column + column);
    });
    in.v = op.v.row<T>(token)[value_column];
    in.beta = op.beta.row<T>(token)[head];
    if constexpr (!kByChannel) in.g = op.g.row<T>(token)[head];
    return in;
  };
  const auto prefetch = [&](int64_t token) {
    const int64_t column = key_column + min(lane * kVectors * kWidth, key_dim - 1);
    prefetch_to_l2(op.q.row<T>(token) + column);
    prefetch_to_l2(op.k.row<T>(token) + column);
    prefetch_to_l2(op.v.row<T>(token) + value_column);
    prefetch_to_l2(op.g.row<T>(token) + (kByChannel ? head * key_dim + column - key_column : head));
    prefetch_to_l2(op.beta.row<T>(token) + head);
  };

  float S[kVectors][kWidth] = {};
  if (const float* before = op.state.before(op.sequences, sequence)) {
    each_vector([&](int i, int column) {
      const auto* from = reinterpret_cast<const float4*>(before + value_column * key_dim + column);
      const float4 stored = __ldcs(from);
      S[i][0] = stored.x, S[i][1] = stored.y, S[i][2] = stored.z, S[i][3] = stored.w;
    });
  }
  const Gate gate(op, head, kByChannel ? head * op.key_dim : head);
  pdl_wait();
  pdl_launch_dependents();

  Token<T> next = {};
  if (length > 0) next = load(begin);
#pragma unroll 1
  for (int64_t token = begin, end = begin + length; token < end; ++token) {
    const Token<T> in = next;
    if (token + 1 < end) next = load(token + 1);
    if (token + kPrefetchTokens < end) prefetch(token + kPrefetchTokens);

    if constexpr (kByChannel) {
      each_vector([&](int i, int column) {
        const int64_t first = head * op.key_dim + column;
        float g[kWidth];
        load_floats(op.g.row<T>(token) + first, g);
#pragma unroll
        for (int e = 0; e < kWidth; ++e) {
          S[i][e] =
              fmaf(exp2_minus_one(Gate(op, head, first + e).log2_decay(g[e])), S[i][e], S[i][e]);
        }
      });
    }
    const float decay_less_1 = kByChannel ? 0.0f : exp2_minus_one(gate.log2_decay(to_float(in.g)));
    float k[kVectors][kWidth], qq = 0, kk = 0, qk = 0, read = 0, recalled = 0;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      float q[kWidth];
      in.q[i].upcast(q);
      in.k[i].upcast(k[i]);
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        if constexpr (!kByChannel) S[i][e] = fmaf(decay_less_1, S[i][e], S[i][e]);
        qq = fmaf(q[e], q[e], qq);
        kk = fmaf(k[i][e], k[i][e], kk);
        qk = fmaf(q[e], k[i][e], qk);
        read = fmaf(S[i][e], q[e], read);
        recalled = fmaf(S[i][e], k[i][e], recalled);
      }
    }
    const auto total = [&](float u) { return warp_sum(u, kLanes); };
    const float q_factor = op.scale * norm_factor(op, total(qq));
    const float k_factor = norm_factor(op, total(kk));
    const float error = to_float(in.v) - k_factor * total(recalled);
    const float written = k_factor * beta_of(op, to_float(in.beta)) * error;
    const float y = q_factor * fmaf(written, total(qk), total(read));
    if (lane == 0 && row == own_row) {
      static_cast<T*>(op.y)[token * heads * op.value_dim + value_column] = from_float<T>(y);
    }
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
#pragma unroll
      for (int e = 0; e < kWidth; ++e) S[i][e] = fmaf(written, k[i][e], S[i][e]);
    }
  }

  if (row != own_row) return;
  float* after = op.state.after(op.sequences, sequence) + value_column * key_dim;
  each_vector([&](int i, int column) {
    __stcs(reinterpret_cast<float4*>(after + column), {S[i][0], S[i][1], S[i][2], S[i][3]});
  });
}

}  // namespace

std::optional<Declined> recurrent_declines(const GatedDeltaRule& op, const Context&) {
  if (op.key_dim % kWidth) return Declined::kShape;
  if (op.key_dim > 16 * kVectors * kWidth || op.heads * op.value_dim > INT32_MAX / 512) {
    return Declined::kTooLarge;
  }
  const size_t vector = kWidth * size_of(op.type);
  if (!rows_aligned(vector, op.type, op.q, op.k, op.g_per_channel ? op.g : Rows{}) ||
      !aligned(16, op.state.in, op.state.out)) {
    return Declined::kAlignment;
  }
  return std::nullopt;
}

void run_recurrent(const GatedDeltaRule& op, Lengths lengths, const Context& context) {
  const int lanes = op.key_dim <= 8 * kVectors * kWidth ? 8 : 16;
  const int slices = ceil_div(op.value_dim * lanes, kThreads);
  const int64_t blocks = op.sequences.count * op.heads * slices;
  const bool is_one_wave = blocks <= kBlocksPerSm * context.device().sm_count;
  with_type(op.type, [&](auto type) {
    using T = decltype(type);
    constexpr decltype(&delta_recurrent<T, 8, false>) kKernels[2][2] = {
        {delta_recurrent<T, 8, false>, delta_recurrent<T, 8, true>},
        {delta_recurrent<T, 16, false>, delta_recurrent<T, 16, true>}};
    launch_pdl(kKernels[lanes == 16][op.g_per_channel], blocks, kThreads, 0, context, op,
               RecurrentPlan{lengths, slices, is_one_wave});
  });
}

}  // namespace ssmrt::cuda::delta
