// A dense convolution as a persistent GEMM on wgmma, with M the pixels and K the taps and channels.
//
// A block keeps to one range of output channels. Its producer loads by TMA, in im2col mode if there
// are several taps, and up to three consumer warpgroups each compute 64 pixels at a time. If the
// block's weights fit shared memory, they stay there and the consumers take turns, so that two
// epilogues overlap the third's MMAs. Otherwise the consumers share each stage of weights. TMA
// reorders the weights' rows so that a thread's sums are runs of eight channels, which it stores
// straight from registers. When the tiles are few and K is long, a cluster's blocks split K.
#pragma once

#include "cuda/arch/pdl.cuh"
#include "cuda/module/conv/moments.cuh"
#include "cuda/module/conv/sm90_sums.cuh"

namespace ssmrt::cuda::conv::sm90 {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

__device__ __forceinline__ void load_weights(const Params& params, const Block& block, int step,
                                             uint32_t to, uint32_t barrier) {
  int tap = block.split * params.steps + step;
  const int channel = params.tap_steps.divmod(tap) * kTileSide;
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %3, %3, %4}], [%5];" ::"r"(to),
      "l"(&params.weights), "r"(tap * params.inputs + channel), "r"(0),
      "r"(block.left / kPackedRows), "r"(barrier)
      : "memory");
}

__device__ __forceinline__ void load_pixels(const Params& params, int top, int step,
                                            const Cursor& cursor) {
  char* to = from_shared_address(cursor.data());
  if (!params.is_im2col) return tma_load(to, params.x, {top, 0, step * kTileSide}, cursor.full());
  const Pixel pixel = params.pixels[top];
  const int channel = params.tap_steps.divmod(step) * kTileSide;
  const int across = params.column_taps.divmod(step);
  tma_load_im2col(
      to, params.x,
      {channel, params.columns.first(pixel.column), params.rows.first(pixel.row), pixel.image},
      across * params.columns.dilation, step * params.rows.dilation, cursor.full());
}

// The weights of the ring's first round are asked for before the previous kernel ends. So are the
// rest of resident ones, which count towards that round's last stage.
template <int kWidth>
__device__ __forceinline__ void produce(const Params& params, const Block& block) {
  const int early = min(params.steps, params.stages), first_step = block.split * params.steps;
  Cursor ahead(params, block), cursor(params, block);
#pragma unroll 1
  for (int step = 0; step < early; ++step, ahead.advance()) {
    const int end = params.is_resident && step + 1 == early ? params.steps : step + 1;
    mbarrier_arrive_expect_tx(ahead.full(), (params.height + (end - step) * kWidth) * 128);
#pragma unroll 1
    for (int each = step; each < end; ++each) {
      load_weights(params, block, each, ahead.weights<kWidth>(each), ahead.full());
    }
  }
  pdl_wait();
  int step = 0;
#pragma unroll 1
  for (; step < early; ++step, cursor.advance()) {
    load_pixels(params, block.first_tile * params.height, first_step + step, cursor);
  }
#pragma unroll 1
  for (int tile = block.first_tile; tile < params.row_tiles; tile += params.row_step, step = 0) {
#pragma unroll 1
    for (; step < params.steps; ++step, cursor.advance()) {
      cursor.wait_empty();
      mbarrier_arrive_expect_tx(cursor.full(), params.stage_bytes);
      load_pixels(params, tile * params.height, first_step + step, cursor);
      if (!params.is_resident)
        load_weights(params, block, step, cursor.weights<kWidth>(step), cursor.full());
    }
  }
}

// With no branch, so that the compiler knows the warp to stay together.
__device__ __forceinline__ void mbarrier_arrive_if(bool condition, uint32_t barrier) {
  asm volatile(
      "{ .reg .pred go; setp.ne.b32 go, %1, 0; @go mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::
          "r"(barrier),
      "r"(int{condition})
      : "memory");
}

// A thread's share of a tile is four vectors, in turn from its two rows, with no bank conflicts.
__device__ __forceinline__ void* own_vector(uint32_t first, int i) {
  return from_shared_address((first ^ (i / 2 * 64)) + i % 2 * 8 * 128);
}

// Multiplies a thread's share of a tile by the input scale.
template <class T>
class InputScale {
 public:
  __device__ __forceinline__ InputScale(const Params& params, int row) {
    if (!params.scale) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      images_[half] = params.pixels[min(row + 8 * half, params.pixels.count - 1)].image;
    }
  }

  __device__ __forceinline__ void apply(const Params& params, const Cursor& cursor, int step,
                                        uint32_t own) const {
    const int channel = step * kTileSide + 8 * (threadIdx.x % 8 ^ threadIdx.x % 32 / 4);
    Vector16<T> factors[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      factors[i] = Vector16<T>::load(static_cast<const T*>(params.scale) +
                                     images_[i % 2] * params.scale_stride +
                                     min(channel ^ (i / 2 * 32), params.inputs - 8));
    }
    cursor.wait_full();
#pragma unroll
    for (int i = 0; i < 4; ++i)
      factors[i] = multiply(factors[i], Vector16<T>::load(own_vector(own, i)));
#pragma unroll
    for (int i = 0; i < 4; ++i) factors[i].store(own_vector(own, i));
    fence_proxy_async();
  }

 private:
  int images_[2] = {};
};

template <class T, int kWidth>
__device__ __forceinline__ void consume(const Params& params, const Block& block, int warp) {
  const int consumer = warp / 4;
  const int turns = params.is_resident ? params.consumers : 1;
  const int turn = params.is_resident ? consumer : 0, own_rows = 64 * (consumer - turn);
  // The shuffle keeps the compiler from working this out again in every step.
  const int lane = threadIdx.x % 32;
  const int own_offset =
      __shfl_sync(kFullMask, (threadIdx.x % 128 / 32 * 16 + lane / 4) * 128 + lane % 8 * 16, lane);
  const bool releases = own_offset % 2048 == 0;
  Cursor cursor(params, block);
  cursor.skip(turn * params.steps);
  pdl_wait();
#pragma unroll 1
  for (int tile = block.first_tile + turn * params.row_step; tile < params.row_tiles;
       tile += turns * params.row_step) {
    Sums<T, kWidth> sums(params, block, warp % 4, tile * params.height + own_rows);
    Moments moments[2];
    const InputScale<T> scale(params, tile * params.height + own_rows + own_offset / 128);
    // An mbarrier tells only two phases apart, so a consumer must not wait before its turn.
    if (turns > 1 && tile != block.first_tile) named_barrier_sync(1 + turn, 256);
    uint32_t last_stage = 0;
    fence_registers(sums.at);
#pragma unroll 1
    for (int step = 0; step < params.steps; ++step, cursor.advance()) {
      const uint32_t pixels = cursor.data() + own_rows * 128;
      // Descriptors leave out the block's rank in its cluster.
      const uint32_t a = pixels & 0x3ffff, b = cursor.weights<kWidth>(step) & 0x3ffff;
      if (can_scale(kWidth) && params.scale) {
        scale.apply(params, cursor, block.split * params.steps + step, pixels + own_offset);
        named_barrier_sync(2 + kMaxConsumers + consumer, 128);
      } else {
        cursor.wait_full();
      }
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        wgmma<T, false>(sums.at, wgmma_descriptor<1024>(a, 32 * k),
                        wgmma_descriptor<1024>(b, 32 * k), true);
      }
      wgmma_commit();
      if (params.norm.is_present) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          moments[i % 2].add<T>(Vector16<T>::load(own_vector(pixels + own_offset, i)));
      }
      wgmma_wait<1>();
      mbarrier_arrive_if(releases && step > 0, last_stage);
      last_stage = cursor.empty();
    }
    if (turns > 1 && tile + params.row_step < params.row_tiles) {
      named_barrier_arrive(turn + 1 == turns ? 1 : 2 + turn, 256);
    }
    float scales[2] = {1, 1};
    if (params.norm.is_present) {
      for (int half = 0; half < 2; ++half) {
        scales[half] =
            standardizing_scale(params.norm, moments[half].of_row(), params.inverse_inputs);
      }
    }
    wgmma_wait<0>();
    fence_registers(sums.at);
    mbarrier_arrive_if(releases, last_stage);
    if (can_split(kWidth) && params.split_bits) sums.merge_splits();
    sums.store(scales);
    cursor.skip((turns - 1) * params.steps);
  }
}

#endif

template <class T, int kWidth>
__global__ void __launch_bounds__(128 * kMaxConsumers + producer_threads(kWidth),
                                  kWidth <= 64 ? 2 : 1)
    gemm_sm90(const __grid_constant__ Params params) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  pdl_launch_dependents();
  const int warp = __shfl_sync(kFullMask, threadIdx.x / 32, 0), producer = 4 * params.consumers;
  const int others = (1 << params.split_bits) - 1;
  Block block;
  block.split = blockIdx.x & others;
  block.first_tile = blockIdx.x >> params.split_bits;
  block.left = params.column_tiles.divmod(block.first_tile) * kWidth;
  block.memory = __shfl_sync(kFullMask, shared_address(shared_memory()), 0);
  block.ring_end = block.memory + params.stages * params.stage_bytes;
  if (warp == producer && elect_one()) {
    prefetch_tensor_map(params.weights);
    prefetch_tensor_map(params.x);
    Cursor cursor(params, block);
#pragma unroll 1
    for (int stage = 0; stage < params.stages; ++stage, cursor.advance()) {
      mbarrier_init(cursor.full(), 1);
      mbarrier_init(cursor.empty(), params.is_resident ? 4 : producer);
    }
    mbarrier_init(block.ring_end + kSumsBarrierOffset, 1);
    mbarrier_arrive_expect_tx(block.ring_end + kSumsBarrierOffset,
                              others * kWidth * 256 >> params.split_bits);
    fence_mbarrier_init();
  }
  __syncthreads();
  if (can_split(kWidth) && others) cluster_sync<false>();
  if (warp < producer) {
    if constexpr (producer_threads(kWidth) == 128) setmaxnreg_inc<160>();
    float* bias = from_shared_address<float>(block.ring_end + kBiasOffset);
#pragma unroll
    for (int first = 0; first < kWidth; first += 128) {
      const int i = min(first + threadIdx.x, kWidth - 1);
      bias[i] = params.bias ? params.bias[min(block.left + i, params.outputs - 1)] : 0;
    }
    named_barrier_sync(1 + kMaxConsumers, 32 * producer);
    consume<T, kWidth>(params, block, warp);
  } else {
    if constexpr (producer_threads(kWidth) == 128) setmaxnreg_dec<32>();
    if (warp == producer && elect_one()) produce<kWidth>(params, block);
  }
#endif
}

}  // namespace ssmrt::cuda::conv::sm90
