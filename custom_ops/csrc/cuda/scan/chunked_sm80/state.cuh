// A block's 64 channels of one head's state, in tensor-core accumulators, and its loads and stores.
#pragma once

#include "cuda/scan/chunked_sm80/chunk.cuh"

namespace ssmrt::cuda {

// What one part of a split sequence adds to the state, and its decay. Folding the parts before a
// segment by S <- decay S + state gives the state that enters it.
template <int kSlabs>
struct PartialState {
  float4 state[kSlabs][8][kChunkThreads];
  float decay;
};

template <int kSlabs>
struct ChunkState {
  Accumulator slabs[kSlabs] = {};

  // This thread holds channels channel(0) and channel(1) of the block's 64.
  static __device__ __forceinline__ int channel(int half) {
    return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half;
  }

  __device__ __forceinline__ void scale(float factor) {
    each_pair([&](int, int, float& a, float& b) {
      a *= factor;
      b *= factor;
    });
  }

  template <class Op>
  __device__ __forceinline__ void load(const Op& op, const ChunkWork& work, int64_t sequence) {
    with_state_type(op, [&](auto stored) {
      const auto* row = op.state.template before<decltype(stored)>(op.sequences, sequence);
      if (!row) return;
      each_stored_pair(op, work, row, [](auto* at, float& a, float& b) {
        float pair[2];
        load_floats(at, pair);
        a = pair[0];
        b = pair[1];
      });
    });
  }

  template <class Op>
  __device__ __forceinline__ void store(const Op& op, const ChunkWork& work, int64_t sequence) {
    with_state_type(op, [&](auto stored) {
      auto* row = op.state.template after<decltype(stored)>(op.sequences, sequence);
      each_stored_pair(op, work, row, [](auto* at, float& a, float& b) {
        const float pair[2] = {a, b};
        store_floats(at, pair);
      });
    });
  }

  // Adds the trapezoid rule's term for the last token of the previous call.
  template <class T, class Op>
  __device__ __forceinline__ void add_previous_token(const Op& op, const ChunkWork& work,
                                                     int64_t sequence) {
    const float* k = op.k_state.before(op.sequences, sequence);
    const float* x = op.x_state.before(op.sequences, sequence);
    if (!k || !x) return;
    const Coefficients step = coefficients(Recurrence<Op>(op, work.head), [&](int g) {
      return to_float(Recurrence<Op>::gate(op, g).template row<T>(work.first)[work.head]);
    });
#pragma unroll 1
    for (int rank = 0; rank < op.rank; ++rank) {
      float v[2] = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (channel(half) >= op.head_dim) continue;
        v[half] = (step.delta - step.gamma) * x[work.head * op.head_dim + channel(half)] *
                  mimo_factor(op, op.mimo_x, work.head, rank, channel(half));
      }
      const float* key = k + (rank * op.heads + work.head) * op.d_state;
      each_pair([&](int half, int n, float& a, float& b) {
        if (n >= static_cast<int>(op.d_state)) return;
        a = fmaf(v[half], key[n], a);
        b = fmaf(v[half], key[n + 1], b);
      });
    }
  }

  __device__ __forceinline__ void save(PartialState<kSlabs>& partial, float decay) const {
#pragma unroll
    for (int i = 0; i < 8 * kSlabs; ++i) {
      const float* s = slabs[i / 8].at[i % 8];
      partial.state[i / 8][i % 8][threadIdx.x] = make_float4(s[0], s[1], s[2], s[3]);
    }
    if (threadIdx.x == 0) partial.decay = decay;
  }

  // Adds `weight` times a partial state.
  __device__ __forceinline__ void add(const PartialState<kSlabs>& partial, float weight) {
#pragma unroll
    for (int i = 0; i < 8 * kSlabs; ++i) {
      float* s = slabs[i / 8].at[i % 8];
      const float4 added = partial.state[i / 8][i % 8][threadIdx.x];
      s[0] = fmaf(added.x, weight, s[0]);
      s[1] = fmaf(added.y, weight, s[1]);
      s[2] = fmaf(added.z, weight, s[2]);
      s[3] = fmaf(added.w, weight, s[3]);
    }
  }

 private:
  // visit(half, n, a, b), where a and b are elements n and n + 1 of channel(half).
  template <class Visit>
  __device__ __forceinline__ void each_pair(Visit visit) {
#pragma unroll
    for (int i = 0; i < 8 * kSlabs; ++i) {
      float* s = slabs[i / 8].at[i % 8];
      const int n = 8 * i + 2 * (threadIdx.x % 4);
      visit(0, n, s[0], s[1]);
      visit(1, n, s[2], s[3]);
    }
  }

  template <class Op, class Stored, class Visit>
  __device__ __forceinline__ void each_stored_pair(const Op& op, const ChunkWork& work, Stored* row,
                                                   Visit visit) {
    Stored* starts[2];
    int widths[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int p = work.channel + channel(half);
      starts[half] = row + (work.head * op.head_dim + p) * op.d_state + work.first_state;
      widths[half] = p < op.head_dim ? op.d_state - work.first_state : 0;
    }
    each_pair([&](int half, int n, float& a, float& b) {
      if (n < widths[half]) visit(starts[half] + n, a, b);
    });
  }
};

}  // namespace ssmrt::cuda
