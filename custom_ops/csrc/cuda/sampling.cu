// The two ends of a step: uploading its indices, and sampling. A thread block samples one token, in
// passes over a row of logits that lies in L2.
#include "cuda/arch/warp_reduce.cuh"
#include "cuda/kernels.h"
#include "cuda/runtime/launch.cuh"
#include "ops/batch_upload.h"
#include "ops/sampling.h"

namespace ssmrt::cuda {
namespace {

constexpr int kUploadThreads = 256, kSampleThreads = 1024;

__global__ void __launch_bounds__(kUploadThreads)
    upload_batch(const __grid_constant__ BatchUpload upload) {
  const int64_t word = blockIdx.x * int64_t{kUploadThreads} + threadIdx.x;
  if (word < upload.words()) upload.move(word);
}

struct WholeBlock {
  __device__ int rank() const { return threadIdx.x; }
  __device__ int size() const { return kSampleThreads; }
  __device__ void sync() const { __syncthreads(); }
  __device__ void add(uint32_t* to, uint32_t value) const { atomicAdd(to, value); }
  __device__ void set_bits(uint32_t* to, uint32_t bits) const { atomicOr(to, bits); }

  template <int kCount>
  __device__ void sum(float (&values)[kCount]) const {
    __shared__ float shares[kCount][32];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float share = warp_sum(values[i]);
      if (threadIdx.x % 32 == 0) shares[i][threadIdx.x / 32] = share;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = warp_sum(shares[i][threadIdx.x % 32]);
    __syncthreads();
  }

  __device__ Ranked best(Ranked own) const {
    __shared__ float values[32];
    __shared__ int32_t indices[32];
    own = best_in_warp(own);
    if (threadIdx.x % 32 == 0) {
      values[threadIdx.x / 32] = own.value;
      indices[threadIdx.x / 32] = own.index;
    }
    __syncthreads();
    own = best_in_warp({values[threadIdx.x % 32], indices[threadIdx.x % 32]});
    __syncthreads();
    return own;
  }

  static __device__ Ranked best_in_warp(Ranked own) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const Ranked other{__shfl_xor_sync(kFullMask, own.value, distance),
                         __shfl_xor_sync(kFullMask, own.index, distance)};
      if (other.beats(own)) own = other;
    }
    return own;
  }
};

__global__ void __launch_bounds__(kSampleThreads)
    count_tokens(const __grid_constant__ Sampling sampling) {
  update_counts(sampling, blockIdx.x, WholeBlock{});
}

// The request may lie in host memory, so a block reads it only once.
__global__ void __launch_bounds__(kSampleThreads, 1)
    sample_tokens(const __grid_constant__ Sampling sampling) {
  __shared__ SampleRequest request;
  if (threadIdx.x < sizeof request / sizeof(uint4)) {
    reinterpret_cast<uint4*>(&request)[threadIdx.x] =
        reinterpret_cast<const uint4*>(&sampling.request(blockIdx.x))[threadIdx.x];
  }
  __syncthreads();
  const WholeBlock team;
  Sampler<WholeBlock>(sampling, blockIdx.x, request, team).run();
}

}  // namespace

void run(const BatchUpload& upload, const Context& context) {
  launch(upload_batch, ceil_div(upload.words(), kUploadThreads), kUploadThreads, 0, context,
         upload);
}

void run(const Sampling& sampling, const Context& context) {
  if (sampling.updates_counts) {
    launch(count_tokens, int64_t{sampling.count}, kSampleThreads, 0, context, sampling);
  }
  launch(sample_tokens, int64_t{sampling.count}, kSampleThreads, 0, context, sampling);
}

}  // namespace ssmrt::cuda
