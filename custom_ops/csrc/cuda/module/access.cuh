// Loads and stores of floating elements whose type is known only at run time.
#pragma once

#include "cuda/arch/convert.cuh"
#include "cuda/module/strided.h"

namespace ssmrt::cuda {

// kCount neighbouring elements, as stored. Loading them neither branches nor converts, so the loads
// of several tensors are in flight together.
template <int kCount>
class Stored {
 public:
  static_assert(kCount == 1 || kCount == 4 || kCount == 8);

  __device__ __forceinline__ void load(const void* data, DType type, int64_t index) {
    if (type == DType::kFloat32) {
      load_as<float>(data, index);
    } else {
      load_as<__half>(data, index);
    }
  }

  __device__ __forceinline__ void upcast(DType type, float (&values)[kCount]) const {
    with_type(type, [&](auto t) {
      using T = decltype(t);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if constexpr (sizeof(T) == 4) {
          values[i] = __uint_as_float(words_[i]);
        } else {
          const float2 pair = unpack<T>(words_[i / 2]);
          values[i] = i % 2 ? pair.y : pair.x;
        }
      }
    });
  }

 private:
  template <class T>
  __device__ __forceinline__ void load_as(const void* data, int64_t index) {
    const T* address = static_cast<const T*>(data) + index;
    if constexpr (kCount * sizeof(T) == 2) {
      words_[0] = __half_as_ushort(*address);
    } else {
      const auto vector = Vector<T, kCount>::load(address);
#pragma unroll
      for (int i = 0; i < vector.kWords; ++i) words_[i] = vector.words[i];
    }
  }

  uint32_t words_[kCount] = {};
};

template <int kCount>
__device__ __forceinline__ void read(const Strided& tensor, int64_t index,
                                     float (&values)[kCount]) {
  with_type(tensor.type, [&](auto t) {
    load_floats(static_cast<const decltype(t)*>(tensor.data) + index, values);
  });
}

template <int kCount>
__device__ __forceinline__ void write(const Strided& tensor, int64_t index,
                                      const float (&values)[kCount]) {
  with_type(tensor.type,
            [&](auto t) { store_floats(static_cast<decltype(t)*>(tensor.data) + index, values); });
}

}  // namespace ssmrt::cuda
