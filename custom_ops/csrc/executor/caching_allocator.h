// A caching allocator for the tensors that onnxruntime puts on a GPU. A run's small inputs and its
// logits are allocated and freed in every step, and cudaMalloc takes longer than a decode step.
// Getting the same address again also keeps a captured graph valid.
#pragma once

#include <map>
#include <mutex>
#include <set>

#include "executor/device.h"

namespace ssmrt::graph {

// A device that keeps freed blocks for the next request of their size.
class CachingAllocator final : public Device {
 public:
  explicit CachingAllocator(std::unique_ptr<Device> device) : device_(std::move(device)) {}
  ~CachingAllocator() override { release_spares(); }

  void* allocate(int64_t bytes) override;
  void free(void* memory) noexcept override;
  std::shared_ptr<char> allocate_zeroed(int64_t bytes) override;

  void* allocate_staging(int64_t bytes) override { return device_->allocate_staging(bytes); }
  void free_staging(void* memory) noexcept override { device_->free_staging(memory); }
  void copy(void* to, const void* from, int64_t bytes) override { device_->copy(to, from, bytes); }
  std::vector<char> pack(const Filter& filter) const override { return device_->pack(filter); }
  std::unique_ptr<Queue> make_queue(const QueueOptions& options) override {
    return device_->make_queue(options);
  }

 private:
  void release_spares();

  std::unique_ptr<Device> device_;
  std::mutex mutex_;
  std::map<void*, int64_t> lent_;  // with their sizes; only those small enough to keep
  std::set<std::pair<int64_t, void*>> spares_;
  int64_t spare_bytes_ = 0;
};

}  // namespace ssmrt::graph
