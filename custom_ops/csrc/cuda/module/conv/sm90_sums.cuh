// The accumulators of the wgmma convolution, from the residual to the stores.
#pragma once

#include "cuda/module/conv/sm90_params.cuh"

namespace ssmrt::cuda::conv::sm90 {

// A thread's share of 64 pixels: two rows, and eight of every 32 channels.
template <class T, int kWidth>
class Sums {
 public:
  float at[kWidth / 8][4] = {};

  // They start as the residual, which costs no other registers.
  __device__ __forceinline__ Sums(const Params& params, const Block& block, int warp, int top)
      : params_(params),
        block_(block),
        warp_(warp),
        row_(top + warp * 16 + threadIdx.x % 32 / 4),
        column_(block.left + threadIdx.x % 4 * 8) {
    if (!params.residual.data || !finishes()) return;
    Vector<T, 8> stored[2][kRuns] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const T* from = params.residual.at<T>(params.pixels, row_ + 8 * half) + column_;
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        if (is_inside(half, run)) stored[half][run] = Vector<T, 8>::load(from + 32 * run);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kRuns; ++i) {
      float values[8];
      stored[i % 2][i / 2].upcast(values);
#pragma unroll
      for (int c = 0; c < 8; ++c) sum(i % 2, i / 2, c) = values[c];
    }
  }

  // Each warp's rows are finished by one of the splits, to which the others send their sums.
  __device__ __forceinline__ bool finishes() const {
    return !can_split(kWidth) || owner() == block_.split;
  }

  __device__ __forceinline__ void merge_splits() {
    const int others = (1 << params_.split_bits) - 1;
    const uint32_t barrier = block_.ring_end + kSumsBarrierOffset;
    const uint32_t first = block_.ring_end + params_.sums_offset + threadIdx.x % 32 * 16 +
                           (warp_ >> params_.split_bits) * others * kWidth * 64;
    if (!finishes()) {
      const uint32_t to = address_in(owner(), first + ((block_.split ^ owner()) - 1) * kWidth * 64);
#pragma unroll
      for (int j = 0; j < kWidth / 8; ++j)
        store_async(to + 512 * j, at[j], address_in(owner(), barrier));
      row_ = params_.pixels.count;  // so that it stores nothing
      return;
    }
    mbarrier_wait_cluster(barrier, 0);
#pragma unroll 1
    for (int other = 0; other < others; ++other) {
#pragma unroll
      for (int j = 0; j < kWidth / 8; ++j) {
        float more[4];
        load_floats(from_shared_address<float>(first + other * kWidth * 64 + 512 * j), more);
#pragma unroll
        for (int i = 0; i < 4; ++i) at[j][i] += more[i];
      }
    }
  }

  __device__ __forceinline__ void store(const float (&scales)[2]) {
    if (params_.curve == Curve::kTanhGate) {
      store(scales, params_.gate);
    } else if (params_.curve == Curve::kHardSwish) {
      store(scales, [](float u) { return evaluate(Function::kHardSwish, u); });
    } else if (params_.curve == Curve::kClamp) {
      store(scales, [&](float u) { return min_or_nan(max_or_nan(u, 0), params_.ceiling); });
    } else {
      store<can_be_unaligned(kWidth)>(scales, [](float u) { return u; });
    }
  }

 private:
  static constexpr int kRuns = kWidth / 32;

  __device__ __forceinline__ int owner() const { return warp_ & ((1 << params_.split_bits) - 1); }
  __device__ __forceinline__ float& sum(int half, int run, int channel) {
    return at[4 * run + channel / 2][2 * half + channel % 2];
  }
  __device__ __forceinline__ bool is_inside(int half, int run) const {
    return row_ + 8 * half < params_.pixels.count && column_ + 32 * run < params_.outputs;
  }

  template <bool kMayBeUnaligned = false, class Of>
  __device__ __forceinline__ void store(const float (&scales)[2], Of of) {
    const float* bias = from_shared_address<float>(block_.ring_end + kBiasOffset);
    T* const rows[] = {params_.y.at<T>(params_.pixels, row_) + column_,
                       params_.y.at<T>(params_.pixels, row_ + 8) + column_};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      float shifts[8], values[8];
      load_floats(bias + 32 * run + threadIdx.x % 4 * 8, shifts);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int c = 0; c < 8; ++c)
          values[c] = of(fmaf(sum(half, run, c), scales[half], shifts[c]));
        auto vector = Vector<T, 8>::downcast(values);
        // Otherwise the arithmetic moves under a branch for each vector, and loses its overlap.
        for (uint32_t& word : vector.words) asm volatile("" : "+r"(word));
        if (kMayBeUnaligned && !params_.has_vectors) {
#pragma unroll
          for (int c = 0; c < 8; ++c) {
            if (is_inside(half, run) && column_ + 32 * run + c < params_.outputs) {
              rows[half][32 * run + c] = from_float<T>(values[c]);
            }
          }
        } else if (is_inside(half, run)) {
          vector.store(rows[half] + 32 * run);
        }
      }
    }
  }

  const Params& params_;
  const Block& block_;
  int warp_, row_, column_;  // the warp counts within its warpgroup
};

}  // namespace ssmrt::cuda::conv::sm90
