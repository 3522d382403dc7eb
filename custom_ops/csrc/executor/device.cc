#include "executor/device.h"

namespace ssmrt::graph {

char* Block::reserve(int64_t bytes) {
  bytes = std::max<int64_t>(bytes, 1);
  if (bytes <= bytes_) return data_;
  release();
  void* memory = side_ == kDevice ? device_.allocate(bytes) : device_.allocate_staging(bytes);
  if (!memory) throw OutOfMemory(purpose_, static_cast<double>(bytes));
  bytes_ = bytes;
  return data_ = static_cast<char*>(memory);
}

void Block::release() {
  if (data_) side_ == kDevice ? device_.free(data_) : device_.free_staging(data_);
  data_ = nullptr;
  bytes_ = 0;
}

}  // namespace ssmrt::graph
