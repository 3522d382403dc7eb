// The experts' grouped GEMM, on any card's tensor cores.
//
// A block multiplies 128 of an expert's choices by 128 of its weight rows. Its eight warps keep
// 64 x 32 sums each in registers, while three stages of 128 bytes of every row pass through shared
// memory. The inputs are gathered as they are copied.
//
// fp32 inputs may have 16-bit weights of type W, which fill half of each row of a stage.
#pragma once

#include "cuda/arch/mma_3xtf32.cuh"
#include "cuda/arch/mma_tile.cuh"
#include "cuda/gemm/grouped.cuh"

namespace ssmrt::cuda {

inline constexpr int kGroupSide = 128;
inline constexpr int kGroupThreads = 256;
inline constexpr int kGroupStages = 3;
inline constexpr int kOperandBytes = kGroupSide * 128;
inline constexpr int kGroupSharedBytes = kGroupStages * 2 * kOperandBytes;

// One thread's share of the copies: 16 bytes of every 32nd row of both operands. In a gated layer,
// eight gate rows alternate with their eight value rows, so that a thread ends up with both.
template <class T, class W>
class GroupCopier {
 public:
  __device__ __forceinline__ GroupCopier(const GroupedGemm& gemm, const ExpertGroup& group,
                                         int64_t first_output)
      : depth_(gemm.k), count_(group.count) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = 32 * i + threadIdx.x / 8;
      inputs_[i] = gemm.input<T>(group.first + min(row, group.count - 1));
      const int output = gemm.gated ? row / 16 * 8 + row % 8 : row;
      weights_[i] = gemm.weight_row<W>(group.expert, first_output + output, gemm.gated && row & 8);
    }
  }

  __device__ __forceinline__ void start(int step, uint32_t stage) const {
    const int at = (8 * step + threadIdx.x % 8) * (16 / sizeof(T));
    const int weights_at = (8 * step * sizeof(W) / sizeof(T) + threadIdx.x % 8) * (16 / sizeof(W));
    const bool has_weights = weights_at < depth_ && threadIdx.x % 8 < 8 * sizeof(W) / sizeof(T);
    const uint32_t to = stage + swizzle_offset(threadIdx.x / 8, threadIdx.x % 8);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool present = 32 * i + static_cast<int>(threadIdx.x) / 8 < count_;
      cp_async(to + 4096 * i, inputs_[i] + at, at < depth_ && present);
      cp_async(to + 4096 * i + kOperandBytes, weights_[i] + weights_at, has_weights);
    }
  }

 private:
  const T* inputs_[4];
  const W* weights_[4];
  int depth_, count_;
};

// What ldmatrix would give for 16 rows and 8 columns of weights, had they been stored in fp32.
template <class W>
__device__ __forceinline__ void load_upcast(uint32_t (&b)[4], const char* weights, int down,
                                            int k) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const char* vector = weights + swizzle_offset(16 * down + 8 * (i / 2) + lane / 4, k);
    b[i] = __float_as_uint(to_float(reinterpret_cast<const W*>(vector)[4 * (i % 2) + lane % 4]));
  }
}

// Adds one stage's terms to the warp's sums. Warp w has the choices from 64 (w / 4) and the weight
// rows from 32 (w % 4). Both element sizes take 32 bytes of a row at a time, in the same way.
template <class T, class W>
__device__ __forceinline__ void add_stage(float (&sums)[4][4][4], const char* tiles) {
  const uint32_t stage = shared_address(tiles);
  const int warp = threadIdx.x / 32;
#pragma unroll(sizeof(T) == 2 ? 4 : 1)
  for (int k = 0; k < 4; ++k) {
    uint32_t b[2][4];
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      if constexpr (std::is_same_v<T, W>) {
        ldmatrix(b[j], stage + kOperandBytes + ldmatrix_row_major(warp % 4 * 2 + j, k));
      } else {
        load_upcast<W>(b[j], tiles + kOperandBytes, warp % 4 * 2 + j, k);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint32_t a[4];
      ldmatrix(a, stage + ldmatrix_col_major(warp / 4 * 4 + i, k));
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const uint32_t b0 = b[j / 2][j % 2 * 2], b1 = b[j / 2][j % 2 * 2 + 1];
        if constexpr (sizeof(T) == 2) {
          mma<T>(sums[i][j], a, b0, b1);
        } else if constexpr (sizeof(W) == 4) {
          mma_3xtf32(sums[i][j], Tf32Split<4>(a), Tf32Split<2>({b0, b1}));
        } else {  // 16-bit weights are exact in TF32
          const Tf32Split<4> parts(a);
          float product[4] = {};
          mma_tf32(product, parts.tail, b0, b1);
          mma_tf32(product, parts.head, b0, b1);
#pragma unroll
          for (int e = 0; e < 4; ++e) sums[i][j][e] += product[e];
        }
      }
    }
  }
}

// The sums go through shared memory, so that each thread finishes eight outputs of one choice.
inline constexpr int kSumsPitch = kGroupSide + 8;

__device__ __forceinline__ void spill_sums(const float (&sums)[4][4][4], float* spilled) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  spilled += (warp / 4 * 64 + lane / 4) * kSumsPitch + warp % 4 * 32 + lane % 4 * 2;
#pragma unroll
  for (int row = 0; row < 8; ++row) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float* pair = &sums[row / 2][j][row % 2 * 2];
      *reinterpret_cast<float2*>(spilled + 8 * row * kSumsPitch + 8 * j) =
          make_float2(pair[0], pair[1]);
    }
  }
}

template <class T>
__device__ __forceinline__ void store_outputs(const GroupedGemm& gemm, const ExpertGroup& group,
                                              int64_t first_output, const float* spilled) {
  const int shift = gemm.gated ? 3 : 4;  // a row has 2^shift runs of eight outputs
  const int run = threadIdx.x % (1 << shift);
  const int64_t output = first_output + 8 * run;
  if (output >= gemm.n) return;
  for (int row = threadIdx.x >> shift; row < group.count; row += kGroupThreads >> shift) {
    const float* from = spilled + row * kSumsPitch + (run << (7 - shift));
    float results[8], values[8];
    load_floats(from, results);
    if (gemm.gated) load_floats(from + 8, values);
    activate(gemm.activation, results);
#pragma unroll
    for (int i = 0; i < 8; ++i) results[i] *= gemm.gated ? values[i] : 1.0f;
    store_floats(static_cast<T*>(gemm.outputs) + (group.first + row) * gemm.n + output, results);
  }
}

// blockIdx.x counts the tiles of weight rows within the groups.
template <class T, class W>
__global__ void __launch_bounds__(kGroupThreads, sizeof(T) == 2 ? 2 : 1)
    moe_grouped_gemm_sm80(const GroupedGemm gemm, FastDivmod across) {
  int number = blockIdx.x;
  const int64_t first_output = across.divmod(number) * (gemm.gated ? kGroupSide / 2 : kGroupSide);
  const ExpertGroup group = gemm.groups[number];
  if (group.count == 0) return;

  const GroupCopier<T, W> copier(gemm, group, first_output);
  const int steps = (gemm.k * sizeof(T) + 127) / 128;
  const bool has_rows = threadIdx.x < 128 || group.count > 64;
  const auto stage = [](int step) {
    return shared_memory() + step % kGroupStages * 2 * kOperandBytes;
  };
  const auto fetch = [&](int step) {
    if (step < steps) copier.start(step, shared_address(stage(step)));
    cp_async_commit();
  };

  float sums[4][4][4] = {};
  for (int step = 0; step < kGroupStages - 1; ++step) fetch(step);
  for (int step = 0; step < steps; ++step) {
    cp_async_wait<kGroupStages - 2>();
    __syncthreads();
    fetch(step + kGroupStages - 1);
    if (has_rows) add_stage<T, W>(sums, stage(step));
  }

  float* spilled = reinterpret_cast<float*>(shared_memory());
  __syncthreads();
  if (has_rows) spill_sums(sums, spilled);
  __syncthreads();
  store_outputs<T>(gemm, group, first_output, spilled);
}

}  // namespace ssmrt::cuda
