// Mamba-3's keys, queries and values in the pipelined scan. Each warp of an output consumer rotates
// its own 16 rows. C stays in its registers, and B and x go back to the stage.
#pragma once

#include "cuda/scan/chunked_sm80/rotary.cuh"
#include "cuda/scan/pipelined_sm90/job.cuh"

namespace ssmrt::cuda::pipelined {

// Rows 16 `down` to 16 `down` + 15 of a tile, with each stored row repeated 2^kShift times.
template <int kShift = 0>
__device__ __forceinline__ FragmentA load_rows(const char* tile, int down) {
  const int lane = threadIdx.x % 32;
  const int offset = swizzle_offset((kWarpRows * down + lane % 16) >> kShift, lane / 16);
  FragmentA rows;
#pragma unroll
  for (int k = 0; k < 4; ++k) ldmatrix(rows.at[k], shared_address(tile) + (offset ^ k << 5));
  return rows;
}

template <class V>
class Rotary {
 public:
  // By both output consumers. A barrier must follow.
  static __device__ __forceinline__ void load_constants(const Mamba3Scan& op, int head) {
    Memory<V>& memory = Memory<V>::shared();
    const int i = threadIdx.x % (kConsumers * kChunkThreads);
    const int quad = i / 64, rank = i / 16 % 4, lane = i / 4 % 4, e = i % 4;
    const int n = 8 * (4 * quad + e) + 2 * lane, p = 16 * quad + e / 2 * 8 + 2 * lane + e % 2;
    const int64_t at = (head * op.rank + rank) * op.d_state + n;
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      const float* bias = m ? op.C_bias : op.B_bias;
      reinterpret_cast<uint32_t*>(memory.biases[m])[i] =
          rank < op.rank && n < op.d_state ? pack<T>(bias[at], bias[at + 1]) : 0;
    }
    if constexpr (V::kMimo) {
      reinterpret_cast<float*>(memory.mimo_x)[i] =
          rank < op.rank && p < op.head_dim ? mimo_factor(op, op.mimo_x, head, rank, p) : 0;
    }
  }

  static __device__ __forceinline__ void rotate(int stage, int warp, FragmentA (&C)[kSlabs]) {
    Memory<V>& memory = Memory<V>::shared();
    auto& tiles = memory.stages[stage];
    FragmentA B[kSlabs] = {load_rows(tiles.B[0], warp), load_rows(tiles.B[1], warp)};
    const FragmentA cos_sin = load_rows<V::kShift>(memory.cos_sin[stage], warp);
    add_bias(0, B);
    add_bias(1, C);
    rotate_pairs(cos_sin, B, C);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab)
      store_fragment<typename V::Mma>(tiles.B[slab], warp, B[slab]);
    if constexpr (V::kMimo) {
      FragmentA x = load_rows<V::kShift>(memory.loaded_x(stage), warp);
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const float4 by = memory.mimo_x[k][own_constants()];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float2 pair = unpack<T>(x.at[k][i]);
          x.at[k][i] = pack<T>(pair.x * (i / 2 ? by.z : by.x), pair.y * (i / 2 ? by.w : by.y));
        }
      }
      store_fragment<typename V::Mma>(tiles.x, warp, x);
    }
    V::Mma::fence_shared();
    mbarrier_arrive(memory.rotated(stage));
  }

  // Stores k_state and x_state. `stage` holds the sequence's last chunk, already rotated.
  static __device__ __forceinline__ void store_small_states(const Mamba3Scan& op, const Job& job,
                                                            int stage) {
    store_last_token<T>(op, job.work, job.sequence, Memory<V>::shared().stages[stage].B);
  }

 private:
  using T = typename V::T;

  static __device__ __forceinline__ int own_constants() { return threadIdx.x % (4 << V::kShift); }

  // This thread's two elements of columns 8 j to 8 j + 7, in its upper or lower row.
  template <class Operand>
  static __device__ __forceinline__ auto& word(Operand& rows, int j, int half) {
    return rows.at[j / 2][j % 2 * 2 + half];
  }

  static __device__ __forceinline__ void add_bias(int matrix, FragmentA (&rows)[kSlabs]) {
#pragma unroll
    for (int quad = 0; quad < 4; ++quad) {
      const uint4 loaded = Memory<V>::shared().biases[matrix][quad][own_constants()];
      const uint32_t bias[] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        uint32_t& pair = word(rows[quad / 2], quad % 2 * 4 + i / 2, i % 2);
        pair = add_pairs<T>(pair, bias[i / 2]);
      }
    }
  }

  static __device__ __forceinline__ float2 rotated(float u, float v, float2 by) {
    return make_float2(u * by.x - v * by.y, u * by.y + v * by.x);
  }

  static __device__ __forceinline__ void rotate_pairs(const FragmentA& cos_sin,
                                                      FragmentA (&B)[kSlabs],
                                                      FragmentA (&C)[kSlabs]) {
#pragma unroll
    for (int i = 0; i < (V::kMimo ? 16 : 32); ++i) {
      const int j = i / 4, half = i / 2 % 2;
      FragmentA(&rows)[kSlabs] = i % 2 ? C : B;
      const float2 u = unpack<T>(word(rows[0], j, half));
      if constexpr (V::kMimo) {
        const float2 v = unpack<T>(word(rows[1], j, half));
        const float2 left = rotated(u.x, v.x, unpack<__half>(word(cos_sin, 2 * j, half)));
        const float2 right = rotated(u.y, v.y, unpack<__half>(word(cos_sin, 2 * j + 1, half)));
        word(rows[0], j, half) = pack<T>(left.x, right.x);
        word(rows[1], j, half) = pack<T>(left.y, right.y);
      } else {
        const float2 pair = rotated(u.x, u.y, unpack<__half>(word(cos_sin, j, half)));
        word(rows[0], j, half) = pack<T>(pair.x, pair.y);
      }
    }
  }
};

}  // namespace ssmrt::cuda::pipelined
