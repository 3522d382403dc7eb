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

// The consumers' instruction `number`, which must be the current one or the next.
__device__ __forceinline__ const Instruction& instruction(unsigned number) {
  return control().queues[0][number % kQueued];
}

__device__ __forceinline__ float* in_shared(const Words& vector) {
  return reinterpret_cast<float*>(shared_memory() + sizeof(Control)) + vector.offset;
}

__device__ __forceinline__ void sync_consumers() { named_barrier_sync(1, kConsumers); }

class Mailbox {
 public:
  __device__ __forceinline__ Mailbox() : words_(control().mailbox), tag_(control().tag) {}

  __device__ __forceinline__ void post(int offset, float value) const {
    asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(words_ + offset),
                 "r"((__float_as_uint(value) & ~1u) | tag_));
  }

  // values[i] gets the kWidth words at offsets[i], once all have been posted.
  template <int kCount, int kWidth>
  __device__ __forceinline__ void receive(const int (&offsets)[kCount],
                                          float (&values)[kCount][kWidth]) const {
    uint32_t words[kCount][kWidth], stale;
#pragma unroll 1
    do {
#pragma unroll
      for (int i = 0; i < kCount; ++i) load(words[i], words_ + offsets[i]);
      stale = 0;
#pragma unroll
      for (int i = 0; i < kCount * kWidth; ++i) {
        const uint32_t untagged = words[i / kWidth][i % kWidth] ^ tag_;
        values[i / kWidth][i % kWidth] = __uint_as_float(untagged);
        stale |= untagged;
      }
      asm("" : "+r"(stale));  // or the compiler would test each word by itself
    } while (stale & 1);
  }

  // values[i] gets four elements of a vector in either space, from at[i] on.
  template <int kCount>
  __device__ __forceinline__ void read(const Words& vector, const int (&at)[kCount],
                                       float (&values)[kCount][4]) const {
    int offsets[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) offsets[i] = vector.offset + at[i];
    if (vector.space == Space::kMailbox) return receive(offsets, values);
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      load_floats(in_shared({Space::kShared, offsets[i]}), values[i]);
  }

 private:
  static __device__ __forceinline__ void load(uint32_t (&word)[1], const uint32_t* from) {
    asm volatile("ld.relaxed.gpu.global.b32 %0, [%1];" : "=r"(word[0]) : "l"(from));
  }
  static __device__ __forceinline__ void load(uint32_t (&words)[4], const uint32_t* from) {
    asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(from));
  }

  uint32_t* words_;
  uint32_t tag_;
};

}  // namespace ssmrt::cuda::persistent
