// How a warp of the GEMV kernel takes weights through shared memory, for each weight format.
//
// N is divided into units, and a unit's K into steps of about 1 KB of weights. fetch() starts a
// step's copy into a stage. add() multiplies a stage that has landed by the staged x, with the
// weights as the MMA's operand A and the eight tokens as its columns. sums[run][i] is for
// row(run, i / 2) of the unit, and token 2 (lane % 4) + i % 2.
#pragma once

#include "cuda/arch/tf32_sum.cuh"
#include "cuda/gemm/qgemm_fragments.cuh"
#include "ops/gemm.h"

namespace ssmrt::cuda {

// As cp_async, for bytes that are read once: L2 drops them before activations and state.
__device__ __forceinline__ void copy_weights(uint32_t to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to),
               "l"(from), "r"(valid ? 16 : 0), "l"(evict_first())
               : "memory");
}

// A unit is 16 features, or 8 and their second projection. A lane multiplies what it copied.
// Activations of type T meet weights of type W. In fp32 they do so through 3xTF32.
template <class T, class W = T>
class DenseWeights {
 public:
  using Element = T;
  using Staged = T;
  static constexpr int kVector = 16 / sizeof(W);
  static constexpr int kRuns = 1, kStepInputs = 4 * kVector, kStageBytes = 1024;
  // Staged inputs after each token's, so that two tokens are read from different banks.
  static constexpr int kPadding = sizeof(T) == sizeof(W) ? kStepInputs : 4;
  static constexpr bool kLaunchesDependentsEarly = true;

  static SSMRT_INLINE int unit_features(const Gemm& gemm) { return gemm.second.weight ? 8 : 16; }
  static __device__ __forceinline__ int row(int, int half) {
    return threadIdx.x % 32 / 4 + 8 * half;
  }

  __device__ __forceinline__ explicit DenseWeights(const Gemm& gemm) : gemm_(gemm) {}

  // Features past the end read the last row instead, and are never stored.
  __device__ __forceinline__ void seek(int unit) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool is_second = half && gemm_.second.weight;
      const int feature = unit * unit_features(gemm_) + row(0, half && !is_second);
      rows_[half] = static_cast<const W*>((is_second ? gemm_.second : gemm_.projection).weight) +
                    min(feature, static_cast<int>(gemm_.n) - 1) * gemm_.k;
    }
  }

  __device__ __forceinline__ void fetch(uint32_t stage, int step) const {
    const int at = kStepInputs * step + kVector * (threadIdx.x % 4);
    const uint32_t to = stage + 16 * (threadIdx.x % 32);
    copy_weights(to, rows_[0] + at, at < static_cast<int>(gemm_.k));
    copy_weights(to + 512, rows_[1] + at, at < static_cast<int>(gemm_.k));
  }

  __device__ __forceinline__ void add(float (&sums)[kRuns][4], const char* stage, const T* inputs,
                                      int) const {
    if constexpr (sizeof(T) == 2) {
      const uint4* own = reinterpret_cast<const uint4*>(stage) + threadIdx.x % 32;
      const uint4 low = own[0], high = own[32];
      const uint4 x = reinterpret_cast<const uint4*>(inputs)[threadIdx.x % 4];
      mma<T>(sums[0], {low.x, high.x, low.y, high.y}, x.x, x.y);
      mma<T>(sums[0], {low.z, high.z, low.w, high.w}, x.z, x.w);
    } else {
      add_in_tf32(sums[0], reinterpret_cast<const W*>(stage) + kVector * (threadIdx.x % 32),
                  inputs + kVector * (threadIdx.x % 4));
    }
  }

 private:
  static __device__ __forceinline__ void add_in_tf32(float (&sums)[4], const W* own,
                                                     const float* inputs) {
    float low[kVector], high[kVector];
    load_floats(own, low);
    load_floats(own + 32 * kVector, high);
    const auto x = Vector<float, kVector>::load(inputs);
    Tf32Sum step;
#pragma unroll
    for (int i = 0; i < kVector; i += 2) {
      const uint32_t a[4] = {__float_as_uint(low[i]), __float_as_uint(high[i]),
                             __float_as_uint(low[i + 1]), __float_as_uint(high[i + 1])};
      const Tf32Split<2> b({x.words[i], x.words[i + 1]});
      sizeof(W) == 4 ? step.add(Tf32Split<4>(a), b) : step.add(a, b);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += step[i];
  }

  const Gemm& gemm_;
  const W* rows_[2];
};

// A unit is a band, and a step is one 8-bit tile or two 4-bit ones.
template <class T, int kBits>
class QuantizedWeights {
 public:
  using Element = T;
  using Staged = MmaElement<T>;
  static constexpr int kPadding = 32;
  static constexpr int kTiles = 8 / kBits, kTileBytes = QuantizedMatrix::kScaleBytes + 128 * kBits;
  static constexpr int kRuns = 2, kStepInputs = 32 * kTiles, kStageBytes = kTiles * kTileBytes;
  // Starting the next kernel only after the wait makes a 2.7b model's step 8% faster on an H100.
  static constexpr bool kLaunchesDependentsEarly = false;

  static SSMRT_INLINE int unit_features(const Gemm&) { return 32; }
  static __device__ __forceinline__ int row(int run, int half) {
    return 16 * run + threadIdx.x % 32 / 4 * 2 + half;
  }

  __device__ __forceinline__ explicit QuantizedWeights(const Gemm& gemm) : matrix_(gemm.quantized) {
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      const int at = 512 * i + 16 * (threadIdx.x % 32), start = at < kTileBytes ? 0 : kTileBytes;
      places_[i] = start + place(at - start);
    }
  }

  __device__ __forceinline__ void seek(int unit) {
    own_ = matrix_.data + unit * matrix_.blocks * kTileBytes + 16 * (threadIdx.x % 32);
  }

  __device__ __forceinline__ void fetch(uint32_t stage, int step) const {
    const int at = 16 * (threadIdx.x % 32);
    const int left = (static_cast<int>(matrix_.blocks) - step * kTiles) * kTileBytes;
    const uint8_t* from = own_ + step * kStageBytes;
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      if (i == 2 && 1024 + at >= kStageBytes) break;
      copy_weights(stage + places_[i], from + 512 * i, 512 * i + at < left);
    }
  }

  // An fp32 input has a second part, `apart` elements on.
  __device__ __forceinline__ void add(float (&sums)[kRuns][4], const char* stage,
                                      const MmaElement<T>* inputs, int apart) const {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kTiles; ++i, stage += kTileBytes, inputs += 32) {
      SlabTile tile = {};
#pragma unroll
      for (int run = 0; run < 2; ++run) {
        const char* own =
            stage + place(QuantizedMatrix::kScaleBytes + 128 * (threadIdx.x % 4) + 4 * row(run, 0));
        tile.scales[run] = *reinterpret_cast<const uint32_t*>(stage + 2 * row(run, 0));
        tile.integers[run][0] = *reinterpret_cast<const uint2*>(own);
        if (kBits == 8) tile.integers[run][1] = *reinterpret_cast<const uint2*>(own + 512);
      }
      TileInputs<T> x;
#pragma unroll
      for (int part = 0; part < x.kParts; ++part) {
        const uint2* fours =
            reinterpret_cast<const uint2*>(inputs + part * apart) + threadIdx.x % 4;
        x.parts[part] = {{fours[0].x, fours[0].y, fours[4].x, fours[4].y}};
      }
      DequantizedTile<T>(tile, kBits).accumulate(sums, x);
    }
    __syncwarp();
  }

 private:
  // Where a byte of a tile is staged. Four groups are read at once, so each starts in other banks.
  static __device__ __forceinline__ int place(int byte) {
    const int at = byte - static_cast<int>(QuantizedMatrix::kScaleBytes);
    return at < 0 ? byte : QuantizedMatrix::kScaleBytes + (at ^ (at >> 7 & 3) << 5);
  }

  const QuantizedMatrix& matrix_;
  const uint8_t* own_;  // this lane's first vector of the band
  int places_[3];       // of its vectors in a stage
};

}  // namespace ssmrt::cuda
