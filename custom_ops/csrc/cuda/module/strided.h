// The host's questions about a strided tensor.
#pragma once

#include <initializer_list>

#include "core/call.h"
#include "ops/module/strided.h"

namespace ssmrt::cuda {

inline bool is_floating(DType type) {
  return type == DType::kFloat32 || type == DType::kFloat16 || type == DType::kBFloat16;
}

// Whether the tensor can be read in vectors of `count` elements along the last of its axes, each
// aligned to its own size or to 16 bytes. An absent tensor can.
inline bool comes_in_vectors(const Strided& tensor, const int64_t* sizes, int rank, int count) {
  if (!tensor.data) return true;
  const int64_t size = size_of(tensor.type), bytes = std::min<int64_t>(count * size, 16);
  if (tensor.strides[rank - 1] != 1 || sizes[rank - 1] % count) return false;
  for (int axis = 0; axis + 1 < rank; ++axis) {
    if (sizes[axis] > 1 && tensor.strides[axis] * size % bytes) return false;
  }
  return reinterpret_cast<uintptr_t>(tensor.data) % bytes == 0;
}

inline bool comes_in_vectors(const Strided& tensor, std::initializer_list<int64_t> sizes,
                             int count) {
  return comes_in_vectors(tensor, sizes.begin(), sizes.size(), count);
}

// The part of a tensor that starts `offset` elements on.
inline Strided advanced(Strided tensor, int64_t offset) {
  if (tensor.data) tensor.data = static_cast<char*>(tensor.data) + offset * size_of(tensor.type);
  return tensor;
}

// For a count that a kernel holds in 32 bits. The margin lets it round up to whole tiles.
inline int narrow(int64_t count) {
  if (count > INT32_MAX - (1 << 20)) {
    throw InvalidArgument("the input is too large for one call: split it");
  }
  return count;
}

}  // namespace ssmrt::cuda
