// The threads of a context on the CPU. onnxruntime lends its own pool only during one of its runs.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "core/tasks.h"
#include "cpu/kernels.h"

namespace ssmrt::generation {

// One thread at a time runs loops on it, and works on them too.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  cpu::Context context() { return {parallel_for, this, static_cast<int>(workers_.size()) + 1}; }

  // Runs `job` with a pool made of the threads of `host`, which are lent for all of its loops at
  // once. Handing each loop to onnxruntime's pool made an int8 decode step up to 12% slower.
  using Job = std::function<void(const cpu::Context&)>;
  static void run_on_threads_of(const cpu::Context& host, const Job& job);

 private:
  ThreadPool(int threads, int own_workers);
  void stop();
  static void parallel_for(const void* pool, size_t count, void (*task)(void*, size_t), void* data);
  void run_unclaimed_tasks(int thread);
  void work(int thread);

  // A range of consecutive tasks. Each thread starts on its own shard and then helps with the
  // others, because consecutive tasks read consecutive weights, which the earlier one prefetches.
  struct alignas(64) Shard {
    std::atomic<int64_t> unclaimed{0};
    int64_t end = 0;
  };
  static constexpr int kMaxShards = 32;  // every thread visits every shard in each loop

  // A thread reads `tasks_` and a shard's `end` only after it has claimed a task, and the loop does
  // not end before that task does. So a worker that comes late or not at all holds up nobody.
  Shard shards_[kMaxShards];
  const int shard_count_;
  Tasks* tasks_ = nullptr;
  alignas(64) std::atomic<int64_t> unfinished_{0};
  alignas(64) std::atomic<uint64_t> loops_{0};  // idle workers watch this
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::thread> workers_;
};

}  // namespace ssmrt::generation
