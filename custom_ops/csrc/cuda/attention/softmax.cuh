// The online softmax of a warp's 16 rows, on its tensor-core accumulators. Element [j][i] is row
// lane / 4 + 8 (i / 2), column 8 j + 2 (lane % 4) + i % 2.
#pragma once

#include <cmath>

#include "cuda/arch/math.cuh"
#include "cuda/attention/tile_scheduler.cuh"

namespace ssmrt::cuda::attention {

class OnlineSoftmax {
 public:
  __device__ __forceinline__ OnlineSoftmax(const Problem& problem, const QueryTile& tile,
                                           int first_row)
      : row_(first_row + threadIdx.x % 32 / 4) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      seen_[half] = tile.seen_by(problem, row_ + 8 * half);
      seen_[half].end = min(seen_[half].end, tile.keys.end);
    }
  }

  // Turns Q K^T for the keys from `first_key` on into unnormalised weights, under every option.
  template <int kBlocks>
  __device__ __forceinline__ void update(const Problem& problem, DType type, const QueryTile& tile,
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
    apply_causal_mask(first_key, scores);
    // A bias may be the lowest finite number, which overflows unless it is subtracted first.
    exponentiate(scores, 1.0f, [](float score, float row_max) {
      return approx_exp2((score - row_max) * kLog2E);
    });
  }

  // update() in fewer instructions, for a positive scale and no mask or bias. The running maximum
  // is then in units of ln 2.
  template <int kBlocks>
  __device__ __forceinline__ void update_unmasked(float scale, int first_key,
                                                  float (&scores)[kBlocks][4]) {
    const float factor = scale * kLog2E;
    apply_causal_mask(first_key, scores);
    exponentiate<true>(scores, factor, [=](float score, float row_max) {
      return approx_exp2(fmaf(score, factor, -row_max));
    });
  }

  // Brings the sums over earlier keys to the scale of the newest weights.
  template <int kBlocks>
  __device__ __forceinline__ void rescale(float (&sums)[kBlocks][4]) const {
    each(sums, [&](float& sum, int half, int) { sum *= rescale_[half]; });
  }

  // Divides by the sum of the weights. A row that saw no key gets zeros.
  template <int kBlocks>
  __device__ __forceinline__ void normalize(float (&sums)[kBlocks][4]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      sum_[half] += __shfl_xor_sync(kFullMask, sum_[half], 1);
      sum_[half] += __shfl_xor_sync(kFullMask, sum_[half], 2);
      rescale_[half] = sum_[half] == 0 ? 0.0f : approx_reciprocal(sum_[half]);
    }
    rescale(sums);
  }

  // Leaves this split's output for split_kv_merge. `unit` is that of the scores.
  template <int kBlocks>
  __device__ __forceinline__ void store_partial(const TileScheduler& scheduler,
                                                const QueryTile& tile, float (&output)[kBlocks][4],
                                                float unit) const {
    const int column = 2 * (threadIdx.x % 4);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (row_ + 8 * half >= tile.rows) continue;
      const int64_t at = scheduler.partial(row_ + 8 * half, blockIdx.y);
      if (column == 0) scheduler.partial_stats[at] = make_float2(max_[half] * unit, sum_[half]);
      float* to = scheduler.partial_outputs + at * (8 * kBlocks) + column;
#pragma unroll
      for (int j = 0; j < kBlocks; ++j) {
        *reinterpret_cast<float2*>(to + 8 * j) =
            make_float2(output[j][2 * half], output[j][2 * half + 1]);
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
  __device__ __forceinline__ void apply_causal_mask(int first_key,
                                                    float (&scores)[kBlocks][4]) const {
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
    float row_maxes[2] = {-INFINITY, -INFINITY};
    each(scores,
         [&](float& score, int half, int) { row_maxes[half] = fmaxf(row_maxes[half], score); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float row_max = fmaxf(row_maxes[half], __shfl_xor_sync(kFullMask, row_maxes[half], 1));
      row_max = fmaxf(row_max, __shfl_xor_sync(kFullMask, row_max, 2));
      row_max = fmaxf(row_max * factor, max_[half]);
      row_maxes[half] = row_max == -INFINITY ? 0.0f : row_max;
      rescale_[half] = approx_exp2((max_[half] - row_maxes[half]) * (kBaseTwo ? 1.0f : kLog2E));
      max_[half] = row_max;
      sum_[half] *= rescale_[half];
    }
    each(scores, [&](float& score, int half, int) {
      score = weight(score, row_maxes[half]);
      sum_[half] += score;
    });
  }

  int row_;  // the first of this thread's two
  KeyRange seen_[2];
  float max_[2] = {-INFINITY, -INFINITY};  // the largest score so far
  float sum_[2] = {};                      // this thread's share of the sum of weights
  float rescale_[2] = {};
};

}  // namespace ssmrt::cuda::attention
