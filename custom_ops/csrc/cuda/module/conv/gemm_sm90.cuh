// A dense convolution as a persistent GEMM on wgmma, with M the pixels and K the taps and channels.
//
// A block keeps to one range of output channels. Its producer loads by TMA, in im2col mode if there
// are several taps, and up to three consumer warpgroups each compute 64 pixels at a time. If the
// block's weights fit shared memory, they stay there and the consumers take turns, so that two
// epilogues overlap the third's MMAs. Otherwise the consumers share each stage of weights. TMA
// reorders the weights' rows so that a thread's sums are runs of eight channels, which it stores
// straight from registers.
#pragma once

#include "cuda/arch/keep.cuh"
#include "cuda/arch/pdl.cuh"
#include "cuda/arch/tma_im2col.cuh"
#include "cuda/gemm/tma_pipeline.cuh"
#include "cuda/module/conv/moments.cuh"
#include "cuda/module/conv/pixels.cuh"
#include "cuda/module/functions.cuh"

namespace ssmrt::cuda::conv::sm90 {

inline constexpr int kMaxConsumers = 3;
// After the ring's stages come its barriers, the bias, and any resident weights.
inline constexpr int kBiasOffset = 256, kWeightsOffset = 1024;

// Wide tiles take registers from a whole producer warpgroup.
SSMRT_INLINE constexpr int producer_threads(int width) { return width > 128 ? 128 : 32; }

// The widest tile has no registers left for an input scale.
SSMRT_INLINE constexpr bool can_scale(int width) { return width <= 128; }

// The functions that the epilogue has. It is written out for every sum, so they are few.
enum class Curve { kLine, kClamp, kHardSwish, kTanhGate };

struct Params {
  CUtensorMap weights, x;
  PixelGrid pixels;
  Axis rows, columns;
  OutputRows y, residual;
  const float* bias;
  const void* scale;
  int64_t scale_stride;
  Standardization norm;
  float inverse_inputs;
  Curve curve;
  TanhGate gate;
  float ceiling;  // of kClamp
  bool has_vectors, is_im2col, is_resident;
  int outputs, inputs, steps;
  FastDivmod tap_steps, column_taps, column_tiles;
  int consumers;
  int height, row_tiles, row_step;  // a block takes every `row_step`th tile of `height` pixels
  Ring ring;                        // a stage has the pixels, and then any weights
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

__device__ __forceinline__ char* after_stages(const Params& params) {
  return shared_memory() + params.ring.stages * params.ring.stage_bytes;
}

template <int kWidth>
__device__ __forceinline__ char* weights_of(const Params& params, const Stage& stage, int step) {
  return params.is_resident ? after_stages(params) + kWeightsOffset + step * kWidth * 128
                            : stage.data() + params.height * 128;
}

template <int kWidth>
__device__ __forceinline__ void produce(const Params& params, int first_tile, int left) {
  const auto open = [&](const Stage& stage, int step, bool with_weights) {
    mbarrier_arrive_expect_tx(stage.full(), (params.height + (with_weights ? kWidth : 0)) * 128);
    if (!with_weights) return;
    int tap = step;
    const int channel = params.tap_steps.divmod(tap) * kTileSide;
#pragma unroll
    for (int row = 0; row < kWidth; row += kPackedRows) {
      tma_load(weights_of<kWidth>(params, stage, step) + row * 128, params.weights,
               {(left + row) / 2, 0, tap * params.inputs + channel}, stage.full());
    }
  };
  const int early = min(params.steps, params.ring.stages);
  Stage ahead(params.ring), stage(params.ring);
#pragma unroll 1
  for (int step = 0; step < early; ++step, ahead.advance()) open(ahead, step, true);
  pdl_wait();
#pragma unroll 1
  for (int tile = first_tile; tile < params.row_tiles; tile += params.row_step) {
    const bool is_first = tile == first_tile;
#pragma unroll 1
    for (int step = 0; step < params.steps; ++step, stage.advance()) {
      if (!is_first || step >= early) {
        stage.wait_empty();
        open(stage, step, is_first || !params.is_resident);
      }
      if (!params.is_im2col) {
        tma_load(stage.data(), params.x, {tile * params.height, 0, step * kTileSide}, stage.full());
        continue;
      }
      const Pixel pixel = params.pixels[tile * params.height];
      int down = step;
      const int channel = params.tap_steps.divmod(down) * kTileSide;
      const int across = params.column_taps.divmod(down);
      tma_load_im2col(stage.data(), params.x,
                      {channel, params.columns.first(pixel.column), params.rows.first(pixel.row),
                       pixel.image},
                      across * params.columns.dilation, down * params.rows.dilation, stage.full());
    }
  }
}

// A thread's share of 64 pixels: two rows, and eight of every 32 channels.
template <class T, int kWidth>
class Sums {
 public:
  float at[kWidth / 8][4];

  // They start as the residual, which costs no other registers.
  __device__ __forceinline__ Sums(const Params& params, int top, int left)
      : params_(params),
        row_(top + threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4),
        column_(left + threadIdx.x % 4 * 8) {
    Vector<T, 8> stored[2][kRuns] = {};
    if (params.residual.data) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const T* from = params.residual.at<T>(params.pixels, row_ + 8 * half) + column_;
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
          if (is_inside(half, run)) stored[half][run] = Vector<T, 8>::load(from + 32 * run);
        }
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

  __device__ __forceinline__ void store(const float (&scales)[2]) {
    if (params_.curve == Curve::kTanhGate) {
      store(scales, params_.gate);
    } else if (params_.curve == Curve::kHardSwish) {
      store(scales, [](float u) { return evaluate(Function::kHardSwish, u); });
    } else if (params_.curve == Curve::kClamp) {
      store(scales, [&](float u) { return min_or_nan(max_or_nan(u, 0), params_.ceiling); });
    } else {
      store<kWidth <= 64>(scales, [](float u) { return u; });
    }
  }

 private:
  static constexpr int kRuns = kWidth / 32;

  __device__ __forceinline__ float& sum(int half, int run, int channel) {
    return at[4 * run + channel / 2][2 * half + channel % 2];
  }
  __device__ __forceinline__ bool is_inside(int half, int run) const {
    return row_ + 8 * half < params_.pixels.count && column_ + 32 * run < params_.outputs;
  }

  template <bool kMayBeUnaligned = false, class Of>
  __device__ __forceinline__ void store(const float (&scales)[2], Of of) {
    const float* bias = reinterpret_cast<float*>(after_stages(params_) + kBiasOffset);
    T* const rows[] = {params_.y.at<T>(params_.pixels, row_) + column_,
                       params_.y.at<T>(params_.pixels, row_ + 8) + column_};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      float shifts[8], values[8];
      load_floats(bias + 32 * run + threadIdx.x % 4 * 8, shifts);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int c = 0; c < 8; ++c) values[c] = of(fmaf(sum(half, run, c), scales[half], shifts[c]));
        auto vector = Vector<T, 8>::downcast(values);
        // Otherwise the arithmetic moves under a branch for each vector, and loses its overlap.
        for (uint32_t& word : vector.words) keep(word);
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
  int row_, column_;
};

// With no branch, so that the compiler knows the warp to stay together.
__device__ __forceinline__ void mbarrier_arrive_if(bool condition, uint32_t barrier) {
  asm volatile(
      "{ .reg .pred go; setp.ne.b32 go, %1, 0; @go mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(barrier),
      "r"(int{condition})
      : "memory");
}

// A consumer's place in the ring. One warp's instructions bound the main loop of a narrow tile, so
// it counts addresses up, where a Stage would work them out.
class Cursor {
 public:
  __device__ __forceinline__ Cursor(const Params& params, uint32_t memory)
      : ring_(params.ring), memory_(memory), barriers_(memory + ring_.stages * ring_.stage_bytes) {}

  __device__ __forceinline__ uint32_t data() const { return memory_ + slot_ * ring_.stage_bytes; }
  __device__ __forceinline__ uint32_t empty() const { return barriers_ + 16 * slot_ + 8; }
  __device__ __forceinline__ void wait_full() const { mbarrier_wait(barriers_ + 16 * slot_, phase_); }
  __device__ __forceinline__ void advance() {
    if (++slot_ == ring_.stages) slot_ = 0, phase_ ^= 1;
  }
  __device__ __forceinline__ void skip(int count) {
#pragma unroll 1
    for (slot_ += count; slot_ >= ring_.stages; slot_ -= ring_.stages) phase_ ^= 1;
  }

 private:
  const Ring& ring_;
  uint32_t memory_, barriers_;
  int slot_ = 0, phase_ = 0;
};

// A thread's share of a tile is four vectors, in turn from its two rows, with no bank conflicts.
__device__ __forceinline__ void* own_vector(uint32_t first, int i) {
  return __cvta_shared_to_generic((first ^ (i / 2 * 64)) + i % 2 * 8 * 128);
}

// Multiplies a thread's share of a tile by the input scale.
template <class T>
class InputScale {
 public:
  __device__ __forceinline__ InputScale(const Params& params, int row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      images_[half] = params.pixels[min(row + 8 * half, params.pixels.count - 1)].image;
    }
  }

  __device__ __forceinline__ void apply(const Params& params, const Cursor& cursor, int step, uint32_t own) const {
    const int channel = step * kTileSide + 8 * (threadIdx.x % 8 ^ threadIdx.x % 32 / 4);
    Vector16<T> factors[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      factors[i] = Vector16<T>::load(static_cast<const T*>(params.scale) + images_[i % 2] * params.scale_stride +
                                     min(channel ^ (i / 2 * 32), params.inputs - 8));
    }
    cursor.wait_full();
#pragma unroll
    for (int i = 0; i < 4; ++i) factors[i] = multiply(factors[i], Vector16<T>::load(own_vector(own, i)));
#pragma unroll
    for (int i = 0; i < 4; ++i) factors[i].store(own_vector(own, i));
    fence_proxy_async();
  }

 private:
  int images_[2];
};

template <class T, int kWidth>
__device__ __forceinline__ void consume(const Params& params, int consumer, int first_tile,
                                        int left) {
  const int turns = params.is_resident ? params.consumers : 1;
  const int turn = params.is_resident ? consumer : 0, own_rows = 64 * (consumer - turn);
  const uint32_t memory = __shfl_sync(kFullMask, shared_address(shared_memory()), 0);
  const uint32_t resident = memory + params.ring.stages * params.ring.stage_bytes + kWeightsOffset;
  // Shuffles make these cheaper to keep than to work out again.
  const int lane = threadIdx.x % 32;
  const int own_offset = __shfl_sync(kFullMask, (threadIdx.x % 128 / 32 * 16 + lane / 4) * 128 + lane % 8 * 16, lane);
  const bool releases = own_offset % 2048 == 0;
  Cursor cursor(params, memory);
  cursor.skip(turn * params.steps);
  pdl_wait();
#pragma unroll 1
  for (int tile = first_tile + turn * params.row_step; tile < params.row_tiles;
       tile += turns * params.row_step) {
    Sums<T, kWidth> sums(params, tile * params.height + own_rows, left);
    Moments moments[2];
    const InputScale<T> scale(params, tile * params.height + own_rows + own_offset / 128);
    // An mbarrier tells only two phases apart, so a consumer must not wait before its turn.
    if (turns > 1 && tile != first_tile) named_barrier_sync(1 + turn, 256);
    uint32_t last_stage = 0;
    fence_registers(sums.at);
#pragma unroll 1
    for (int step = 0; step < params.steps; ++step, cursor.advance()) {
      const uint32_t pixels = cursor.data() + own_rows * 128;
      const uint32_t weights = params.is_resident ? resident + step * kWidth * 128 : cursor.data() + params.height * 128;
      if (can_scale(kWidth) && params.scale) {
        scale.apply(params, cursor, step, pixels + own_offset);
        named_barrier_sync(2 + kMaxConsumers + consumer, 128);
      } else {
        cursor.wait_full();
      }
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        wgmma<T, false>(sums.at, wgmma_descriptor<1024>(pixels, 32 * k), wgmma_descriptor<1024>(weights, 32 * k), true);
      }
      wgmma_commit();
      if (params.norm.is_present) {
#pragma unroll
        for (int i = 0; i < 4; ++i) moments[i % 2].add<T>(Vector16<T>::load(own_vector(pixels + own_offset, i)));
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
        const float own = standardizing_scale(params.norm, moments[half].on_diagonal(), params.inverse_inputs);
        scales[half] = __shfl_sync(kFullMask, own, Moments::diagonal_lane());
      }
    }
    wgmma_wait<0>();
    fence_registers(sums.at);
    mbarrier_arrive_if(releases, last_stage);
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
  int first_tile = blockIdx.x;
  const int left = params.column_tiles.divmod(first_tile) * kWidth;
  if (warp == producer && elect_one()) {
    prefetch_tensor_map(params.weights);
    prefetch_tensor_map(params.x);
    Stage::init_barriers(params.ring, params.is_resident ? 4 : producer);
  }
  __syncthreads();
  if (warp < producer) {
    if constexpr (producer_threads(kWidth) == 128) setmaxnreg_inc<160>();
    float* bias = reinterpret_cast<float*>(after_stages(params) + kBiasOffset);
#pragma unroll
    for (int first = 0; first < kWidth; first += 128) {
      const int i = min(first + threadIdx.x, kWidth - 1);
      bias[i] = params.bias ? params.bias[min(left + i, params.outputs - 1)] : 0;
    }
    named_barrier_sync(1 + kMaxConsumers, 32 * producer);
    consume<T, kWidth>(params, warp / 4, first_tile, left);
  } else {
    if constexpr (producer_threads(kWidth) == 128) setmaxnreg_dec<32>();
    if (warp == producer && elect_one()) produce<kWidth>(params, first_tile, left);
  }
#endif
}

}  // namespace ssmrt::cuda::conv::sm90
