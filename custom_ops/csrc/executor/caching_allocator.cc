#include "executor/caching_allocator.h"

#include "compiler/memory_plan.h"

namespace ssmrt::graph {
namespace {

// The logits of 64 sequences over a vocabulary of 260,000, and a few of those.
constexpr int64_t kLargestKept = 64 << 20, kMostSpareBytes = 256 << 20;

// Eight sizes for each doubling, so that at most an eighth is wasted.
int64_t size_class(int64_t bytes) {
  const int64_t step = std::max(bucket_of(bytes) / 16, kAlignment);
  return (std::max<int64_t>(bytes, 1) + step - 1) / step * step;
}

}  // namespace

void* CachingAllocator::allocate(int64_t bytes) {
  const bool is_kept = bytes <= kLargestKept;
  if (is_kept) bytes = size_class(bytes);
  const std::lock_guard<std::mutex> lock(mutex_);
  void* memory = nullptr;
  // The lowest address, so that the same requests get the same blocks in whatever order they came
  // back.
  if (const auto spare = spares_.lower_bound({bytes, nullptr});
      spare != spares_.end() && spare->first == bytes) {
    memory = spare->second;
    spares_.erase(spare);
    spare_bytes_ -= bytes;
  } else if (!(memory = device_->allocate(bytes))) {
    release_spares();
    memory = device_->allocate(bytes);
  }
  if (memory && is_kept) lent_[memory] = bytes;
  return memory;
}

std::shared_ptr<char> CachingAllocator::allocate_zeroed(int64_t bytes) {
  if (auto memory = device_->allocate_zeroed(bytes)) return memory;
  const std::lock_guard<std::mutex> lock(mutex_);
  release_spares();
  return device_->allocate_zeroed(bytes);
}

void CachingAllocator::free(void* memory) noexcept {
  const std::lock_guard<std::mutex> lock(mutex_);
  const auto lent = lent_.find(memory);
  if (lent == lent_.end()) return device_->free(memory);
  if (spare_bytes_ + lent->second > kMostSpareBytes) release_spares();
  spares_.insert({lent->second, memory});
  spare_bytes_ += lent->second;
  lent_.erase(lent);
}

void CachingAllocator::release_spares() {
  for (const auto& [bytes, memory] : spares_) device_->free(memory);
  spares_.clear();
  spare_bytes_ = 0;
}

}  // namespace ssmrt::graph
