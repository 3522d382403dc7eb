// What the wgmma convolution is told, and the layout of its shared memory.
#pragma once

#include "cuda/arch/tma_im2col.cuh"
#include "cuda/module/conv/pixels.cuh"
#include "cuda/module/functions.cuh"

namespace ssmrt::cuda::conv::sm90 {

inline constexpr int kMaxConsumers = 3, kMaxStages = 12;
// Offsets from the end of the ring, where each stage has a `full` and an `empty` mbarrier. What is
// kept for the whole kernel is any resident weights, and then the sums from other splits.
inline constexpr int kSumsBarrierOffset = 16 * kMaxStages, kBiasOffset = 256, kKeptOffset = 1024;

// Wide tiles take registers from a whole producer warpgroup, and have none for the options.
SSMRT_INLINE constexpr int producer_threads(int width) { return width > 128 ? 128 : 32; }
SSMRT_INLINE constexpr bool can_scale(int width) { return width <= 128; }
SSMRT_INLINE constexpr bool can_split(int width) { return width <= 96; }
SSMRT_INLINE constexpr bool can_be_unaligned(int width) { return width <= 64; }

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
  int outputs, inputs;
  int steps, split_bits;  // 2^split_bits blocks of a cluster each take that many steps of K
  FastDivmod tap_steps, column_taps, column_tiles;
  int consumers;
  int height, row_tiles, row_step;  // a block takes every `row_step`th tile of `height` pixels
  int stages, stage_bytes;          // a stage has the pixels, and then any weights
  int sums_offset;                  // from the end of the ring
};

// A block's share of the work.
struct Block {
  int first_tile, left, split;
  uint32_t memory, ring_end;  // addresses in shared memory
};

// A place in the ring. One warp's instructions bound the loops of a narrow tile, so this keeps to
// values that the compiler can hold in uniform registers.
class Cursor {
 public:
  __device__ __forceinline__ Cursor(const Params& params, const Block& block)
      : params_(params), block_(block) {}

  __device__ __forceinline__ uint32_t data() const {
    return block_.memory + slot_ * params_.stage_bytes;
  }
  template <int kWidth>
  __device__ __forceinline__ uint32_t weights(int step) const {
    return params_.is_resident ? block_.ring_end + kKeptOffset + step * kWidth * 128
                               : data() + params_.height * 128;
  }
  __device__ __forceinline__ uint32_t full() const { return block_.ring_end + 16 * slot_; }
  __device__ __forceinline__ uint32_t empty() const { return full() + 8; }
  __device__ __forceinline__ void wait_full() const { mbarrier_wait(full(), phase_); }
  __device__ __forceinline__ void wait_empty() const { mbarrier_wait(empty(), phase_ ^ 1); }

  __device__ __forceinline__ void advance() {
    if (++slot_ == params_.stages) slot_ = 0, phase_ ^= 1;
  }
  __device__ __forceinline__ void skip(int count) {
#pragma unroll 1
    for (slot_ += count; slot_ >= params_.stages; slot_ -= params_.stages) phase_ ^= 1;
  }

 private:
  const Params& params_;
  const Block& block_;
  int slot_ = 0, phase_ = 0;
};

template <class T = char>
__device__ __forceinline__ T* from_shared_address(uint32_t address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

}  // namespace ssmrt::cuda::conv::sm90
