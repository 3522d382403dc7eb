// Quantised weights as mma.sync's operand A, straight from global memory.
//
// A warp's slab is two runs of 16 weight rows: the halves of a band, or 16 gates and their values.
// Lane 4 r + t has rows 2 r and 2 r + 1 of each run, and of each tile the inputs from 4 t and from
// 16 + 4 t. The integers are converted exactly and the scales applied to fp32 sums, so no weight is
// rounded. fp32 inputs are multiplied as two bf16 parts, which keep 16 of their bits.
#pragma once

#include "cuda/gemm/dequantize.cuh"
#include "cuda/gemm/grouped.cuh"

namespace ssmrt::cuda {

template <class T>
using MmaElement = std::conditional_t<kIsHalf<T>, __half, __nv_bfloat16>;

// A lane's share of one tile of one input: four from 4 t and four from 16 + 4 t.
template <class T>
struct TileInputs {
  static constexpr int kParts = sizeof(T) / 2;
  Vector<MmaElement<T>, 8> parts[kParts];

  // `at` is the first of the eight. Inputs past K are zeros.
  static __device__ __forceinline__ TileInputs load(const T* input, int at, int depth,
                                                    bool in_fours) {
    Vector<T, 4> fours[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i, at += 16) {
      if (in_fours) {
        if (at < depth) fours[i] = Vector<T, 4>::load(input + at);
      } else {
        float values[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) values[j] = at + j < depth ? to_float(input[at + j]) : 0.0f;
        fours[i] = Vector<T, 4>::downcast(values);
      }
    }
    TileInputs inputs;
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      if constexpr (kParts == 1) {
        inputs.parts[0].words[pair] = fours[pair / 2].words[pair % 2];
      } else {
        const uint32_t* words = fours[pair / 2].words + pair % 2 * 2;
        const float low = __uint_as_float(words[0]), high = __uint_as_float(words[1]);
        inputs.parts[0].words[pair] = pack<MmaElement<T>>(low, high);
        const float2 head = unpack<MmaElement<T>>(inputs.parts[0].words[pair]);
        inputs.parts[1].words[pair] = pack<MmaElement<T>>(low - head.x, high - head.y);
      }
    }
    return inputs;
  }
};

// A lane's share of one tile of each run, as stored.
struct SlabTile {
  uint32_t scales[2];
  uint2 integers[2][2];  // [run][group t, or with 8 bits t + 4]
};

template <class T>
class DequantizedTile {
 public:
  __device__ __forceinline__ DequantizedTile(const SlabTile& tile, int bits) {
#pragma unroll
    for (int run = 0; run < 2; ++run) scales_[run] = unpack<__half>(tile.scales[run]);
    if (bits == 4) {
      each_word(tile, [](uint32_t first, uint32_t, int step, int pair) {
        return Integers<T>::of_nibbles(in_pairs(first) >> (4 * step + 8 * pair));
      });
    } else {
      each_word(tile, [](uint32_t first, uint32_t second, int step, int pair) {
        return Integers<T>::of_bytes(in_pairs(step ? second : first) >> 8 * pair);
      });
    }
  }

  // sums[run][i] is for row 2 r + i / 2 of the run, and the input of lanes 4 (2 t + i % 2) on.
  __device__ __forceinline__ void accumulate(float (&sums)[2][4],
                                             const TileInputs<T>& inputs) const {
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      float product[4] = {};
#pragma unroll
      for (int part = TileInputs<T>::kParts - 1; part >= 0; --part) {
        const uint32_t* words = inputs.parts[part].words;
        mma<MmaElement<T>>(product, operands_[run][0], words[0], words[1]);
        mma<MmaElement<T>>(product, operands_[run][1], words[2], words[3]);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[run][i] = fmaf(product[i], i < 2 ? scales_[run].x : scales_[run].y, sums[run][i]);
      }
    }
  }

 private:
  // Reorders the bytes to 0, 2, 1, 3, so that one mask extracts two neighbouring inputs' weights.
  static __device__ __forceinline__ uint32_t in_pairs(uint32_t word) {
    return __byte_perm(word, 0, 0x3120);
  }

  template <class Convert>
  __device__ __forceinline__ void each_word(const SlabTile& tile, Convert convert) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int run = i / 8, step = i / 4 % 2, pair = i / 2 % 2, row = i % 2;
      const uint2* words = tile.integers[run];
      operands_[run][step][i % 4] =
          convert(row ? words[0].y : words[0].x, row ? words[1].y : words[1].x, step, pair);
    }
  }

  uint32_t operands_[2][2][4];
  float2 scales_[2];
};

class Slab {
 public:
  // An expert has as many slabs as bands.
  __device__ __forceinline__ Slab(const GroupedGemm& gemm, int expert, int number) : gemm_(gemm) {
    first_output_ = int64_t{number} * (gemm.gated ? 16 : 32) + threadIdx.x % 32 / 4 * 2;
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      const int64_t row = first_output_ + run * (gemm.gated ? gemm.n : 16);
      const uint8_t* tile = gemm.quantized.tile(expert * gemm.quantized.bands + row / 32, 0);
      scales_[run] = tile + 2 * (row % 32);
      integers_[run] =
          tile + QuantizedMatrix::kScaleBytes + 128 * (threadIdx.x % 4) + 4 * (row % 32);
    }
  }

  __device__ __forceinline__ SlabTile load(int block) const {
    const int64_t at = int64_t{block} * static_cast<int>(gemm_.quantized.tile_bytes());
    SlabTile tile = {};
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      const auto* integers = reinterpret_cast<const uint2*>(integers_[run] + at);
      tile.scales[run] = __ldg(reinterpret_cast<const uint32_t*>(scales_[run] + at));
      tile.integers[run][0] = __ldg(integers);
      if (gemm_.quantized.bits == 8) tile.integers[run][1] = __ldg(integers + 64);
    }
    return tile;
  }

  // Stores this lane's outputs for one row. sums[i] is for row 2 r + i % 2 of run i / 2.
  template <class T>
  __device__ __forceinline__ void store(int row, const float (&sums)[4]) const {
    float results[4] = {sums[0], sums[1], sums[2], sums[3]};
    activate(gemm_.activation, results);
    T* outputs = static_cast<T*>(gemm_.outputs) + row * gemm_.n;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int64_t output = first_output_ + i / 2 * 16 + i % 2;
      if (output >= gemm_.n || (i > 1 && gemm_.gated)) break;
      const float bias = gemm_.bias ? gemm_.bias[output] : 0.0f;
      outputs[output] = from_float<T>(fmaf(results[i], gemm_.gated ? sums[i | 2] : 1.0f, bias));
    }
  }

 private:
  const GroupedGemm& gemm_;
  int64_t first_output_;
  const uint8_t *scales_[2], *integers_[2];
};

}  // namespace ssmrt::cuda
