// The activation types (float, __half, __nv_bfloat16) to and from fp32: one element at a time,
// two in a register, or a vector in one memory access.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "core/arguments.h"

namespace ssmrt::cuda {

template <class T>
inline constexpr bool kIsHalf = std::is_same_v<T, __half>;

__device__ __forceinline__ float to_float(float u) { return u; }
__device__ __forceinline__ float to_float(__half u) { return __half2float(u); }
__device__ __forceinline__ float to_float(__nv_bfloat16 u) { return __bfloat162float(u); }

template <class T>
__device__ __forceinline__ T from_float(float u) {
  if constexpr (std::is_same_v<T, float>) {
    return u;
  } else if constexpr (kIsHalf<T>) {
    return __float2half_rn(u);
  } else {
    return __float2bfloat16_rn(u);
  }
}

// Calls visit(T{}) with the element type that `type` names.
#pragma nv_exec_check_disable
template <class Visit>
SSMRT_INLINE void with_16_bit_type(DType type, Visit visit) {
  if (type == DType::kFloat16) {
    visit(__half{});
  } else {
    visit(__nv_bfloat16{});
  }
}

#pragma nv_exec_check_disable
template <class Visit>
SSMRT_INLINE void with_type(DType type, Visit visit) {
  if (type == DType::kFloat32) {
    visit(float{});
  } else {
    with_16_bit_type(type, visit);
  }
}

// For kernels that are compiled once for all three types.
__device__ __forceinline__ float read(DType type, const Rows& rows, int64_t token, int64_t column) {
  float value;
  with_type(type, [&](auto t) { value = to_float(rows.row<decltype(t)>(token)[column]); });
  return value;
}

__device__ __forceinline__ void write(DType type, void* data, int64_t index, float value) {
  with_type(type, [&](auto t) {
    using T = decltype(t);
    static_cast<T*>(data)[index] = from_float<T>(value);
  });
}

// Two 16-bit elements in one register. `low` is the one at the lower address.
template <class T>
__device__ __forceinline__ uint32_t pack(float low, float high) {
  if constexpr (kIsHalf<T>) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

template <class T>
__device__ __forceinline__ float2 unpack(uint32_t pair) {
  if constexpr (kIsHalf<T>) {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  } else {
    return make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u));
  }
}

template <class T>
__device__ __forceinline__ uint32_t add_pairs(uint32_t a, uint32_t b) {
  using Pair = std::conditional_t<kIsHalf<T>, __half2, __nv_bfloat162>;
  const Pair sum = __hadd2(reinterpret_cast<const Pair&>(a), reinterpret_cast<const Pair&>(b));
  return reinterpret_cast<const uint32_t&>(sum);
}

// kCount consecutive elements, as stored. They move in accesses of up to 16 bytes, so their
// address must be a multiple of that.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Vector {
  static constexpr int kWords = sizeof(T) * kCount / 4;
  uint32_t words[kWords];

  static __device__ __forceinline__ Vector load(const void* address) {
    return *static_cast<const Vector*>(address);
  }

  __device__ __forceinline__ void store(void* address) const {
    *static_cast<Vector*>(address) = *this;
  }

  static __device__ __forceinline__ Vector downcast(const float (&values)[kCount]) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (sizeof(T) == 4) {
        vector.words[i] = __float_as_uint(values[i]);
      } else {
        vector.words[i] = pack<T>(values[2 * i], values[2 * i + 1]);
      }
    }
    return vector;
  }

  __device__ __forceinline__ void upcast(float (&values)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (sizeof(T) == 4) {
        values[i] = __uint_as_float(words[i]);
      } else {
        const float2 pair = unpack<T>(words[i]);
        values[2 * i] = pair.x;
        values[2 * i + 1] = pair.y;
      }
    }
  }
};

template <class T, int kCount>
__device__ __forceinline__ void load_floats(const T* address, float (&values)[kCount]) {
  if constexpr (kCount == 1) {
    values[0] = to_float(*address);
  } else {
    Vector<T, kCount>::load(address).upcast(values);
  }
}

template <class T, int kCount>
__device__ __forceinline__ void store_floats(T* address, const float (&values)[kCount]) {
  if constexpr (kCount == 1) {
    *address = from_float<T>(values[0]);
  } else {
    Vector<T, kCount>::downcast(values).store(address);
  }
}

}  // namespace ssmrt::cuda
