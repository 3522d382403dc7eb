// A block's 64 channels of one head's state, in tensor-core accumulators: where it comes from and
// where it goes.
#pragma once

#include "cuda/scan/chunked_sm80/chunk.cuh"

namespace ssmrt::cuda {

// What the first pass leaves of a segment. The state that enters segment i of a sequence is its
// records 0 to i folded by S <- decay S + state; record 0 is a copy of the initial state, which the
// last segment may overwrite before the first has started.
template <int kSlabs>
struct StateRecord {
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

  template <class Op, class Stored>
  __device__ __forceinline__ void load(const Op& op, const ChunkWork& work, const Stored* row) {
    if (!row) return;
    each_stored_pair(op, work, row, [](const Stored* at, float& a, float& b) {
      float pair[2];
      load_floats(at, pair);
      a = pair[0];
      b = pair[1];
    });
  }

  template <class Op, class Stored>
  __device__ __forceinline__ void store(const Op& op, const ChunkWork& work, Stored* row) {
    each_stored_pair(op, work, row, [](Stored* at, float& a, float& b) {
      const float pair[2] = {a, b};
      store_floats(at, pair);
    });
  }

  // Adds what the trapezoid rule owes the last token of the previous call.
  template <class T>
  __device__ __forceinline__ void settle(const Mamba3Scan& op, const ChunkWork& work,
                                         int64_t sequence) {
    const float* k = op.k_state.before(op.sequences, sequence);
    const float* x = op.x_state.before(op.sequences, sequence);
    if (!k || !x) return;
    const float dt = to_float(op.dt.row<T>(work.first)[work.head]) + dt_bias_of(op, work.head);
    const ScanStep step = scan_step(op, dt, 0, to_float(op.trap.row<T>(work.first)[work.head]));
#pragma unroll 1
    for (int rank = 0; rank < op.rank; ++rank) {
      float v[2] = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (channel(half) >= op.head_dim) continue;
        v[half] = (step.delta - step.own) * x[work.head * op.head_dim + channel(half)] *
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

  __device__ __forceinline__ void record(StateRecord<kSlabs>& record, float decay) const {
#pragma unroll
    for (int i = 0; i < 8 * kSlabs; ++i) {
      const float* s = slabs[i / 8].at[i % 8];
      record.state[i / 8][i % 8][threadIdx.x] = make_float4(s[0], s[1], s[2], s[3]);
    }
    if (threadIdx.x == 0) record.decay = decay;
  }

  // Adds `weight` times the record's state.
  __device__ __forceinline__ void add(const StateRecord<kSlabs>& record, float weight) {
#pragma unroll
    for (int i = 0; i < 8 * kSlabs; ++i) {
      float* s = slabs[i / 8].at[i % 8];
      const float4 added = record.state[i / 8][i % 8][threadIdx.x];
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

  template <class Op, class Float, class Visit>
  __device__ __forceinline__ void each_stored_pair(const Op& op, const ChunkWork& work, Float* row,
                                                   Visit visit) {
    Float* starts[2];
    int widths[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int p = work.channel + channel(half);
      starts[half] = row + (work.head * op.head_dim + p) * op.d_state;
      widths[half] = p < op.head_dim ? op.d_state : 0;
    }
    each_pair([&](int half, int n, float& a, float& b) {
      if (n < widths[half]) visit(starts[half] + n, a, b);
    });
  }
};

}  // namespace ssmrt::cuda
