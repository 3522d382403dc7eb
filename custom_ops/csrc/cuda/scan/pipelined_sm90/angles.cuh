// The producer's table of the cosines and sines of each token's angles, for Mamba-3.
//
// A lane owns one pair, and a warp a quarter of a chunk's tokens. So each thread computes the
// prefix sum of its own angles, and the four warps only exchange their totals.
#pragma once

#include <cuda_fp16.h>

#include "cuda/scan/chunked_sm80/rotary.cuh"
#include "cuda/scan/pipelined_sm90/job.cuh"

namespace ssmrt::cuda::pipelined {

template <class V>
class AngleTable {
 public:
  __device__ __forceinline__ AngleTable(const Mamba3Scan& op, const Job& job,
                                        const typename V::R& recurrence)
      : op_(op), job_(job), work_(job.work), warp_(uniform_warp()), recurrence_(recurrence) {
    fetch(0);
    const float* before = op.angle_state.before(op.sequences, job.sequence);
    if (before && pair() < op.pairs) before_ = before[work_.head * op.pairs + pair()];
  }

  // Computes this thread's part of the chunk's table. The whole warpgroup must call this.
  __device__ __forceinline__ void advance(int chunk) {
    const bool exists = first_token(chunk) + pair() % kTokens < work_.length;
    const float rate = exists ? kPi * recurrence_.time_step(dt_.value()) : 0.0f;
    float sums[kTokens];
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      sums[t] = fmaf(approx_tanh(raw_[t].value()), __shfl_sync(kFullMask, rate, t),
                     t ? sums[t ? t - 1 : 0] : 0.0f);
    }
    auto& angle_sums = Memory<V>::shared().angle_sums[job_.stage(chunk) % 2];
    angle_sums[warp_][pair()] = sums[kTokens - 1];
    if (chunk + 1 < job_.chunks) fetch(chunk + 1);
    named_barrier_sync(kProducerBarrier, kChunkThreads);
    float start = before_;
#pragma unroll
    for (int warp = 0; warp < 4; ++warp) {
      before_ += angle_sums[warp][pair()];
      if (warp + 1 == warp_) start = before_;
    }
    before_ = wrap_angle(before_);
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      cos_sin_[t] = pack<__half>(__cosf(start + sums[t]), __sinf(start + sums[t]));
    }
  }

  // A row is laid out so that ldmatrix gives each thread the entries of the pairs that it holds.
  __device__ __forceinline__ void store(char* table) const {
    const int word = V::kMimo ? pair() / 8 * 8 + pair() % 2 * 4 + pair() % 8 / 2 : pair();
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      char* vector = table + swizzle_offset(kTokens * warp_ + t, word / 4);
      reinterpret_cast<uint32_t*>(vector)[word % 4] = cos_sin_[t];
    }
  }

  __device__ __forceinline__ void store_angle_state() const {
    if (warp_ > 0 || pair() >= op_.pairs) return;
    op_.angle_state.after(op_.sequences, job_.sequence)[work_.head * op_.pairs + pair()] = before_;
  }

 private:
  using T = typename V::T;
  static constexpr int kTokens = V::kTokens / 4;  // of a warp

  static __device__ __forceinline__ int pair() { return threadIdx.x % 32; }
  __device__ __forceinline__ int first_token(int chunk) const {
    return chunk * V::kTokens + kTokens * warp_;
  }

  __device__ __forceinline__ void fetch(int chunk) {
    const int first = first_token(chunk);
    const int own = min(first + pair() % kTokens, work_.length - 1);
    dt_.fetch(op_.dt.row<T>(work_.first + own) + work_.head);
    const int tokens = pair() < op_.pairs ? work_.length - first : 0;
    const T* angles = angles_of<T>(op_, work_.first + first, work_.head) + pair();
    const int stride = op_.angles.stride;
#pragma unroll
    for (int t = 0; t < kTokens; ++t) raw_[t].fetch(angles + int64_t{t} * stride, t < tokens);
  }

  const Mamba3Scan& op_;
  const Job& job_;
  const ChunkWork& work_;
  int warp_;
  const typename V::R& recurrence_;
  float before_ = 0;  // the pair's angle before the next chunk
  LazyLoad<T> dt_, raw_[kTokens];
  uint32_t cos_sin_[kTokens];
};

}  // namespace ssmrt::cuda::pipelined
