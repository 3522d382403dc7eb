// How instructions pass vectors to each other, with no barrier among the blocks.
//
// Every word of the mailbox is written exactly once in a step. Its lowest bit is a tag that flips
// from step to step, so a reader polls the data itself until the tags are this step's. That takes
// one trip to L2 and needs no fence, where a flag beside the data would take three.
#pragma once

#include "cuda/arch/ptx_sm80.cuh"
#include "cuda/persistent/instruction.h"

namespace ssmrt::cuda::persistent {

__device__ __forceinline__ Control& control() {
  return *reinterpret_cast<Control*>(shared_memory());
}

__device__ __forceinline__ float* in_shared(const Words& vector) {
  return reinterpret_cast<float*>(shared_memory() + sizeof(Control)) + vector.offset;
}

__device__ __forceinline__ void sync_consumers() { named_barrier_sync(1, kConsumers); }

class Mailbox {
 public:
  __device__ __forceinline__ Mailbox(uint32_t* words, uint32_t tag, int backoff)
      : words_(words), tag_(tag), backoff_(backoff) {}

  __device__ __forceinline__ void post(const Words& vector, int at, float value) const {
    asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(words_ + vector.offset + at),
                 "r"((__float_as_uint(value) & ~1u) | tag_));
  }

  // values[i] gets the word at offsets[i] of the mailbox, or zero if that is negative.
  template <int kCount>
  __device__ __forceinline__ void receive(const int (&offsets)[kCount],
                                          float (&values)[kCount]) const {
    uint32_t words[kCount];
    poll(words, [&] {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (offsets[i] < 0) continue;
        asm volatile("ld.relaxed.gpu.global.b32 %0, [%1];"
                     : "=r"(words[i])
                     : "l"(words_ + offsets[i]));
      }
    });
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = __uint_as_float(words[i] & ~1u);
  }

  // values[i] gets four elements of a vector in either space, from `first` + i `stride` if that is
  // before `end`. The others are zeros.
  template <int kCount>
  __device__ __forceinline__ void read(const Words& vector, int first, int stride, int end,
                                       float (&values)[kCount][4]) const {
    if (vector.space == Space::kShared) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        for (float& value : values[i]) value = 0;
        if (first + i * stride < end) load_floats(in_shared(vector) + first + i * stride, values[i]);
      }
      return;
    }
    uint32_t words[4 * kCount];
    poll(words, [&] {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (first + i * stride >= end) continue;
        uint32_t* four = words + 4 * i;
        asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3])
                     : "l"(words_ + vector.offset + first + i * stride));
      }
    });
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i) values[i / 4][i % 4] = __uint_as_float(words[i] & ~1u);
  }

 private:
  template <int kCount, class Load>
  __device__ __forceinline__ void poll(uint32_t (&words)[kCount], Load load) const {
#pragma unroll
    for (uint32_t& word : words) word = tag_;
    int tries = 0;  // TEMP
#pragma unroll 1
    for (;;) {
      load();
      uint32_t stale = 0;
#pragma unroll
      for (uint32_t word : words) stale |= word ^ tag_;
      if (!(stale & 1)) return;
      if (backoff_) __nanosleep(backoff_);  // TEMP
      if (++tries > 1 << 22) __trap();      // TEMP
    }
  }

  uint32_t* words_;
  uint32_t tag_;
  int backoff_;
};

// The step's one sequence.
struct Sequence {
  int64_t slot;
  int past_length;
  bool resumes;  // or else its state is zero, whatever the pools hold
};

}  // namespace ssmrt::cuda::persistent
