// The online softmax of a warp's 16 rows, on the registers that tensor cores leave their sums in:
// element [j][i] is row lane / 4 + 8 (i / 2), column 8 j + 2 (lane % 4) + i % 2.
#pragma once

#include <cmath>

#include "cuda/arch/math.cuh"
#include "cuda/attention/pass.cuh"

namespace ssmrt::cuda::attention {

class Softmax {
 public:
  __device__ __forceinline__ Softmax(const Problem& problem, const QueryTile& tile, int first_row)
      : row_(first_row + threadIdx.x % 32 / 4) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      seen_[half] = tile.seen_by(problem, row_ + 8 * half);
      seen_[half].end = min(seen_[half].end, tile.keys.end);
    }
  }

  // Turns the products with the keys from `first_key` on into weights, under every option.
  template <int kBlocks>
  __device__ __forceinline__ void weigh(const Problem& problem, DType type, const QueryTile& tile,
                                        int first_key, float (&scores)[kBlocks][4]) {
    each(scores, [&](float& score, int, int) { score *= problem.scale; });
    if (problem.bias.data) {
      each_entry(problem, problem.bias, tile, first_key, scores, [&](float& score, int64_t at) {
        score += read(type, Rows{problem.bias.data}, 0, at);
      });
    }
    if (problem.mask.data) {
      each_entry(problem, problem.mask, tile, first_key, scores, [&](float& score, int64_t at) {
        if (!static_cast<const uint8_t*>(problem.mask.data)[at]) score = -INFINITY;
      });
    }
    hide_unseen(first_key, scores);
    // A bias may be the lowest finite number, which overflows unless it is subtracted first.
    exponentiate(scores, 1.0f,
                 [](float score, float top) { return approx_exp2((score - top) * kLog2E); });
  }

  // The same in fewer instructions, for a positive scale and no mask or bias. Scores are then kept
  // in units of ln 2.
  template <int kBlocks>
  __device__ __forceinline__ void weigh_plain(float scale, int first_key,
                                              float (&scores)[kBlocks][4]) {
    const float factor = scale * kLog2E;
    hide_unseen(first_key, scores);
    exponentiate<true>(scores, factor, [=](float score, float top) {
      return approx_exp2(fmaf(score, factor, -top));
    });
  }

  // Brings the sums over earlier keys to the scale of the newest weights.
  template <int kBlocks>
  __device__ __forceinline__ void fade(float (&sums)[kBlocks][4]) const {
    each(sums, [&](float& sum, int half, int) { sum *= fade_[half]; });
  }

  // Turns the weighted sums into means. A row that saw no key gets zeros.
  template <int kBlocks>
  __device__ __forceinline__ void normalize(float (&sums)[kBlocks][4]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      total_[half] += __shfl_xor_sync(kFullMask, total_[half], 1);
      total_[half] += __shfl_xor_sync(kFullMask, total_[half], 2);
      fade_[half] = total_[half] == 0 ? 0.0f : approx_reciprocal(total_[half]);
    }
    fade(sums);
  }

  // Leaves this split's means for merge_splits. `unit` is that of the scores.
  template <int kBlocks>
  __device__ __forceinline__ void store_partial(const Pass& pass, const QueryTile& tile,
                                                float (&means)[kBlocks][4], float unit) const {
    const int column = 2 * (threadIdx.x % 4);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (row_ + 8 * half >= tile.rows) continue;
      const int64_t at = pass.partial(row_ + 8 * half, blockIdx.y);
      if (column == 0) pass.partial_weights[at] = make_float2(top_[half] * unit, total_[half]);
      float* to = pass.partial_means + at * (8 * kBlocks) + column;
#pragma unroll
      for (int j = 0; j < kBlocks; ++j) {
        *reinterpret_cast<float2*>(to + 8 * j) =
            make_float2(means[j][2 * half], means[j][2 * half + 1]);
      }
    }
  }

 private:
  // Calls visit(element, which of the thread's two rows, column counted from the thread's first).
  template <int kBlocks, class Visit>
  static __device__ __forceinline__ void each(float (&elements)[kBlocks][4], Visit visit) {
#pragma unroll
    for (int j = 0; j < kBlocks; ++j) {
#pragma unroll
      for (int i = 0; i < 4; ++i) visit(elements[j][i], i / 2, 8 * j + i % 2);
    }
  }

  // Calls visit(score, the index of its entry in a mask or bias).
  template <int kBlocks, class Visit>
  __device__ __forceinline__ void each_entry(const Problem& problem,
                                             const Attention::Broadcast& source,
                                             const QueryTile& tile, int first_key,
                                             float (&scores)[kBlocks][4], Visit visit) const {
    int64_t starts[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const QueryTile::Query query = tile.query(problem, row_ + 8 * half);
      starts[half] = tile.sequence * source.batch_stride + query.head * source.head_stride +
                     query.token * source.query_stride;
    }
    const int first = first_key + 2 * (threadIdx.x % 4);
    const int last = source.key_stride ? tile.key_count - 1 : 0;
    each(scores, [&](float& score, int half, int column) {
      visit(score, starts[half] + min(first + column, last));
    });
  }

  template <int kBlocks>
  __device__ __forceinline__ void hide_unseen(int first_key, float (&scores)[kBlocks][4]) const {
    const bool sees_all = first_key >= seen_[1].begin && first_key + 8 * kBlocks <= seen_[0].end;
    if (__all_sync(kFullMask, sees_all)) return;
    const int first = first_key + 2 * (threadIdx.x % 4);
    each(scores, [&](float& score, int half, int column) {
      if (column < seen_[half].begin - first || column >= seen_[half].end - first) {
        score = -INFINITY;
      }
    });
  }

  template <bool kBaseTwo = false, int kBlocks, class Weight>
  __device__ __forceinline__ void exponentiate(float (&scores)[kBlocks][4], float factor,
                                               Weight weight) {
    float tops[2] = {-INFINITY, -INFINITY};
    each(scores, [&](float& score, int half, int) { tops[half] = fmaxf(tops[half], score); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float top = fmaxf(tops[half], __shfl_xor_sync(kFullMask, tops[half], 1));
      top = fmaxf(top, __shfl_xor_sync(kFullMask, top, 2));
      top = fmaxf(top * factor, top_[half]);
      tops[half] = top == -INFINITY ? 0.0f : top;
      fade_[half] = approx_exp2((top_[half] - tops[half]) * (kBaseTwo ? 1.0f : kLog2E));
      top_[half] = top;
      total_[half] *= fade_[half];
    }
    each(scores, [&](float& score, int half, int) {
      score = weight(score, tops[half]);
      total_[half] += score;
    });
  }

  int row_;  // the first of this thread's two
  KeyRange seen_[2];
  float top_[2] = {-INFINITY, -INFINITY};  // the largest score so far
  float total_[2] = {};                    // this thread's share of the sum of weights
  float fade_[2] = {};
};

}  // namespace ssmrt::cuda::attention
