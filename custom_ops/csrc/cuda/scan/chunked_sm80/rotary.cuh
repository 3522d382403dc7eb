// Mamba-3's rotary embedding in the chunked scan: a chunk's B and C become keys and queries, in
// place in shared memory.
//
// A unit is eight pairs, or two 16-byte vectors of a row. A warp takes whole units, with two rows
// in each lane, so that the prefix sum of the angles stays within the warp.
#pragma once

#include "cuda/scan/chunked_sm80/chunk.cuh"

namespace ssmrt::cuda {

inline constexpr int kMostRotaryState = 2 * kTileSide;

template <class T>
struct RotaryMemory {
  T bias[2][kMostChunkedRanks][kMostRotaryState];  // of B, then of C
  float angle[kMostRotaryState / 2];               // before the next chunk
};

// Where one head's row of `angles` starts.
template <class T>
__device__ __forceinline__ const T* angles_of(const Mamba3Scan& op, int64_t token, int head) {
  return op.angles.row<T>(token) + (op.angles_per_head ? head * op.pairs : 0);
}

// Stores the x and the keys of a sequence's last token. `keys` are those of its last chunk.
template <class T>
__device__ __forceinline__ void store_last_token(const Mamba3Scan& op, const ChunkWork& work,
                                                 int64_t sequence,
                                                 const char (&keys)[2][kTileBytes]) {
  const int n = chunk_thread(), row = ((work.length - 1) << rank_shift_of(op)) % kChunkRows;
  if (n < op.head_dim) {
    const int64_t column = work.head * op.head_dim + n;
    op.x_state.after(op.sequences, sequence)[column] =
        to_float(op.x.row<T>(work.first + work.length - 1)[column]);
  }
  float* last = op.k_state.after(op.sequences, sequence);
#pragma unroll 1
  for (int rank = 0; rank < op.rank && n < op.d_state; ++rank) {
    const char* vector = keys[n / kTileSide] + swizzle_offset(row + rank, n / 8 % 8);
    last[(rank * op.heads + work.head) * op.d_state + n] =
        to_float(reinterpret_cast<const T*>(vector)[n % 8]);
  }
}

template <class T>
class ChunkRotary {
 public:
  __device__ __forceinline__ ChunkRotary(const Mamba3Scan& op, const ChunkWork& work,
                                         RotaryMemory<T>& memory)
      : op_(op), work_(work), memory_(memory), first_(chunk_thread() / 32) {}

  // A barrier must follow before rotate().
  __device__ __forceinline__ void load_biases() {
    static_assert(kChunkThreads == kMostRotaryState);
    const int n = chunk_thread();
#pragma unroll
    for (int rank = 0; rank < kMostChunkedRanks; ++rank) {
      const bool exists = rank < op_.rank && n < op_.d_state;
      const int64_t at = (work_.head * op_.rank + rank) * op_.d_state + n;
      memory_.bias[0][rank][n] = from_float<T>(exists ? op_.B_bias[at] : 0.0f);
      memory_.bias[1][rank][n] = from_float<T>(exists ? op_.C_bias[at] : 0.0f);
    }
  }

  // Fetches the angles of this warp's first unit, or of another, for the chunk at token `at`.
  __device__ __forceinline__ void fetch(int at) { fetch(at, first_); }

  __device__ __forceinline__ void fetch(int at, int unit) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = at + ((2 * (threadIdx.x % 32) + i) >> rank_shift_of(op_));
      angles_[i] = {};
      if (8 * unit < op_.pairs && token < work_.length && (i == 0 || op_.rank == 1)) {
        angles_[i] = Vec8::load(angles_of<T>(op_, work_.first + token, work_.head) + 8 * unit);
      }
    }
  }

  template <bool kWithC>
  __device__ __forceinline__ void rotate(int at, const ChunkWeights& weights,
                                         ChunkTiles<2>& tiles) {
    constexpr int kMatrices = kWithC ? 2 : 1;
    const int units = op_.d_state / 16, rank_mask = (1 << rank_shift_of(op_)) - 1;
    // Half of every eight lanes start with their odd row, which avoids bank conflicts.
    const bool odd_first = threadIdx.x / 4 % 2;
    const int row = 2 * (threadIdx.x % 32) + odd_first;
#pragma unroll 1
    for (int unit = first_; unit < min(units, kMostRotaryState / 16); unit += 4) {
      int vectors[2], offsets[2];
#pragma unroll
      for (unsigned half = 0; half < 2; ++half) {
        const unsigned vector = op_.interleaved ? 2 * unit + half : unit + half * units;
        vectors[half] = vector;
        offsets[half] = vector / 8 * kTileBytes + swizzle_offset(row, vector % 8);
      }
      const bool rotates = 8 * unit < static_cast<int>(op_.pairs);
      float angle[2][8] = {}, cosine[8] = {}, sine[8] = {};
      if (rotates) {
        if (unit > first_) fetch(at, unit);
        accumulate(unit, weights, angle);
      }
#pragma unroll 1
      for (int i = 0; i < 2; ++i) {
        // Flipping a row's low bit also flips the swizzle's.
        const auto home = [&](int m, int half) {
          return (m ? tiles.C[0] : tiles.B[0]) + (offsets[half] ^ i * (128 + 16));
        };
        Vec8 biased[kMatrices][2];
#pragma unroll
        for (int n = 0; n < 2 * kMatrices; ++n) {
          const Vec8 raw = Vec8::load(home(n / 2, n % 2));
          const Vec8 bias =
              Vec8::load(memory_.bias[n / 2][(row ^ i) & rank_mask] + 8 * vectors[n % 2]);
#pragma unroll
          for (int w = 0; w < 4; ++w) {
            biased[n / 2][n % 2].words[w] = add_pairs<T>(raw.words[w], bias.words[w]);
          }
        }
        if (rotates) {
          if (i == 0 || rank_mask == 0) {
#pragma unroll
            for (int j = 0; j < 8; ++j) {
              __sincosf(odd_first != (i == 1) ? angle[1][j] : angle[0][j], &sine[j], &cosine[j]);
            }
          }
          if (op_.interleaved) {
            rotate_unit<true>(biased, cosine, sine);
          } else {
            rotate_unit<false>(biased, cosine, sine);
          }
        }
#pragma unroll
        for (int n = 0; n < 2 * kMatrices; ++n) biased[n / 2][n % 2].store(home(n / 2, n % 2));
      }
    }
  }

  // Stores angle_state, k_state and x_state. `last` is the last chunk, already rotated.
  __device__ __forceinline__ void store_small_states(int64_t sequence,
                                                     const ChunkTiles<2>& last) const {
    const int n = chunk_thread(), head = work_.head;
    if (n < op_.pairs) {
      op_.angle_state.after(op_.sequences, sequence)[head * op_.pairs + n] = memory_.angle[n];
    }
    store_last_token<T>(op_, work_, sequence, last.B);
  }

 private:
  using Vec8 = Vector<T, 8>;

  // The angles of this lane's two rows. The last row's are kept for the next chunk.
  __device__ __forceinline__ void accumulate(int unit, const ChunkWeights& weights,
                                             float (&angle)[2][8]) {
    const int lane = threadIdx.x % 32;
    const float2 rate = *reinterpret_cast<const float2*>(weights.angle_rate + 2 * lane);
    float first[8], second[8], before[8];
    angles_[0].upcast(first);
    angles_[1].upcast(second);
    load_floats(memory_.angle + 8 * unit, before);
    if (op_.rank == 1) {
#pragma unroll
      for (int j = 0; j < 8; ++j) second[j] = approx_tanh(second[j]) * rate.y;
    }
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      angle[1][j] = before[j] + warp_inclusive_sum(fmaf(approx_tanh(first[j]), rate.x, second[j]));
      angle[0][j] = angle[1][j] - second[j];
    }
    __syncwarp();
    if (lane == 31) store_floats(memory_.angle + 8 * unit, angle[1]);
    __syncwarp();
    if (lane < 8) memory_.angle[8 * unit + lane] = wrap_angle(memory_.angle[8 * unit + lane]);
  }

  // Rotates one unit of a row of B, and of C if it is there.
  template <bool kInterleaved, int kMatrices>
  static __device__ __forceinline__ void rotate_unit(Vec8 (&units)[kMatrices][2],
                                                     const float (&cosine)[8],
                                                     const float (&sine)[8]) {
#pragma unroll
    for (auto& unit : units) {
      float e[2][8];
      unit[0].upcast(e[0]);
      unit[1].upcast(e[1]);
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        float& u = kInterleaved ? e[j / 4][2 * (j % 4)] : e[0][j];
        float& v = kInterleaved ? e[j / 4][2 * (j % 4) + 1] : e[1][j];
        const float rotated = u * cosine[j] - v * sine[j];
        v = u * sine[j] + v * cosine[j];
        u = rotated;
      }
      unit[0] = Vec8::downcast(e[0]);
      unit[1] = Vec8::downcast(e[1]);
    }
  }

  const Mamba3Scan& op_;
  const ChunkWork& work_;
  RotaryMemory<T>& memory_;
  int first_;  // this warp's first unit
  Vec8 angles_[2];
};

// The angles' counterpart of the partial states, with a block for each segment and head. Number 0
// of a sequence gets its initial angles, and number i + 1 what segment i adds.
template <class T>
__global__ void __launch_bounds__(256) chunked_scan_angles(const __grid_constant__ Mamba3Scan op,
                                                           Segmentation segments, float* partials) {
  constexpr int kLanes = 32;  // a warp for each unit
  const int head = blockIdx.x % static_cast<unsigned>(op.heads), unit = threadIdx.x / kLanes;
  const Segment segment =
      segments.find(op.sequences, blockIdx.x / static_cast<unsigned>(op.heads), true);
  if (segment.sequence < 0 || 8 * unit >= op.pairs) return;
  const int64_t end = op.sequences.begin(segment.sequence) + segment.index * segments.length;
  float sums[8] = {};
  if (segment.index > 0) {
    const Recurrence<Mamba3Scan> recurrence(op, head);
#pragma unroll 4
    for (int back = 1 + threadIdx.x % kLanes; back <= segments.length; back += kLanes) {
      const int64_t token = end - back;
      const float rate = kPi * recurrence.time_step(to_float(op.dt.row<T>(token)[head]));
      float raw[8];
      load_floats(angles_of<T>(op, token, head) + 8 * unit, raw);
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[j] = wrap_angle(fmaf(approx_tanh(raw[j]), rate, sums[j]));
    }
  } else if (const float* before = op.angle_state.before(op.sequences, segment.sequence)) {
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      if (threadIdx.x % kLanes == 0) sums[j] = before[head * op.pairs + 8 * unit + j];
    }
  }
#pragma unroll
  for (int j = 0; j < 8; ++j) sums[j] = warp_sum(sums[j]);
  if (threadIdx.x % kLanes == 0) {
    store_floats(partials + (segment.partial * op.heads + head) * op.pairs + 8 * unit, sums);
  }
}

}  // namespace ssmrt::cuda
