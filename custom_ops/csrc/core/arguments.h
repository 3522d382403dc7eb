// The plain data that op arguments are made of. It is passed by value to CPU and CUDA kernels.
#pragma once

#include <cstdint>

// Always inlined, so that a copy built for a wider instruction set never becomes a shared symbol.
#if defined(__CUDACC__)
#define SSMRT_INLINE __host__ __device__ __forceinline__
#elif defined(_MSC_VER)
#define SSMRT_INLINE __forceinline
#else
#define SSMRT_INLINE inline __attribute__((always_inline))
#endif

namespace ssmrt {

class Binder;
class Bucket;
struct Packing;
struct Ring;
struct Schema;

// Element types, by ONNX's numbers.
enum class DType : int32_t {
  kAbsent = 0,
  kFloat32 = 1,
  kUInt8 = 2,
  kInt32 = 6,
  kInt64 = 7,
  kBool = 9,
  kFloat16 = 10,
  kBFloat16 = 16,
};

SSMRT_INLINE constexpr int64_t size_of(DType type) {
  if (type == DType::kInt64) return 8;
  if (type == DType::kBool || type == DType::kUInt8) return 1;
  return type == DType::kFloat16 || type == DType::kBFloat16 ? 2 : 4;
}

enum class Activation : int32_t { kNone, kRelu, kRelu2, kRelu6, kSilu, kGelu, kHardSwish };

// An input with one contiguous row of activations for each token. Only the alignment of one element
// is promised. An absent input has no data.
struct Rows {
  const void* data = nullptr;
  int64_t stride = 0;  // elements from one token to the next

  template <typename T>
  SSMRT_INLINE const T* row(int64_t token) const {
    return static_cast<const T*>(data) + token * stride;
  }
};

// How the tokens divide into sequences, dense or packed. A sequence may be empty. The arrays are
// checked, and are in the memory of the device that runs the kernel.
struct Sequences {
  int64_t count = 0;
  int64_t tokens = 0;
  int64_t max_length = 0;
  const int32_t* offsets = nullptr;       // absent: every sequence has max_length tokens
  const int32_t* slots = nullptr;         // absent: sequence b has slot b
  const int32_t* past_lengths = nullptr;  // absent: every sequence resumes from its state
  // Only with offsets, in a captured graph that serves steps of many sizes: `tokens` and
  // `max_length` are then upper bounds. Rows from begin(count) on exist but belong to no sequence.
  bool is_padded = false;

  SSMRT_INLINE int64_t begin(int64_t b) const { return offsets ? offsets[b] : b * max_length; }
  SSMRT_INLINE int64_t length(int64_t b) const { return begin(b + 1) - begin(b); }
  SSMRT_INLINE int64_t slot(int64_t b) const { return slots ? slots[b] : b; }
};

// A pool of recurrent state, with a row for each slot. A kernel writes the whole row of every
// sequence in the batch, even an empty one, and no other row. `in` may equal `out`.
struct State {
  const void* in = nullptr;
  void* out = nullptr;
  int64_t row_size = 0;
  DType type = DType::kFloat32;  // bf16 only where the port holds kState

  // The initial state of sequence b. Null means zeros, whatever its row holds. T must be `type`.
  template <typename T = float>
  SSMRT_INLINE const T* before(const Sequences& sequences, int64_t b) const {
    const bool fresh = !in || (sequences.past_lengths && sequences.past_lengths[b] == 0);
    return fresh ? nullptr : static_cast<const T*>(in) + sequences.slot(b) * row_size;
  }
  template <typename T = float>
  SSMRT_INLINE T* after(const Sequences& sequences, int64_t b) const {
    return static_cast<T*>(out) + sequences.slot(b) * row_size;
  }
};

}  // namespace ssmrt
