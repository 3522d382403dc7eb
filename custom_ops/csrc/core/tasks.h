// A helper for thread pools that implement cpu::Context::parallel_for.
#pragma once

#include <atomic>
#include <cstddef>
#include <exception>

namespace ssmrt {

// Runs tasks on threads that must not throw. It catches their exceptions and keeps the first.
class Tasks {
 public:
  Tasks(void (*task)(void*, size_t), void* data) : task_(task), data_(data) {}

  static void run(void* self, size_t index) noexcept {
    Tasks& tasks = *static_cast<Tasks*>(self);
    try {
      tasks.task_(tasks.data_, index);
    } catch (...) {
      if (!tasks.failed_.exchange(true)) tasks.error_ = std::current_exception();
    }
  }
  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  void (*task_)(void*, size_t);
  void* data_;
  std::atomic<bool> failed_{false};
  std::exception_ptr error_;
};

}  // namespace ssmrt
