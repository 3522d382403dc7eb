#include "generation/thread_pool.h"

#include <algorithm>
#include <chrono>
#include <system_error>
#include <utility>

namespace ssmrt::generation {
namespace {

// Long enough to bridge the gaps between kernels. Spinning for longer would, on a busy machine,
// take the core from the thread that has the work.
constexpr std::chrono::microseconds kSpinTime{100};

// Whether `is_done` became true within kSpinTime.
template <class Condition>
bool spin_until(const Condition& is_done) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  for (unsigned spins = 1; !is_done(); ++spins) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
    if (spins % 32 == 0 && std::chrono::steady_clock::now() > deadline) return false;
  }
  return true;
}

}  // namespace

ThreadPool::ThreadPool(int threads) : ThreadPool(threads, threads - 1) {}

ThreadPool::ThreadPool(int threads, int own_workers)
    : shard_count_(std::clamp(threads, 1, kMaxShards)) {
  workers_.reserve(threads);
  try {
    for (int i = 1; i <= own_workers; ++i) workers_.emplace_back([this, i] { work(i); });
  } catch (const std::system_error&) {
    // The threads that did start do all of the work.
  }
}

ThreadPool::~ThreadPool() {
  stop();
  for (std::thread& worker : workers_) worker.join();
}

// The calling thread runs the job, which may read its thread-local state. The others stay until the
// job has ended, so the caller fails to arrive only if the host has more threads than it says. The
// last to arrive then runs the job.
void ThreadPool::run_on_threads_of(const cpu::Context& host, const Job& job) {
  ThreadPool pool(host.threads, 0);
  const std::thread::id caller = std::this_thread::get_id();
  std::atomic<int> helpers{0};
  auto arrive = [&] {
    if (pool.stopping_) return;
    if (std::this_thread::get_id() != caller) {
      if (const int thread = ++helpers; thread < host.threads) return pool.work(thread);
    }
    try {
      job({parallel_for, &pool, host.threads});
    } catch (...) {
      pool.stop();
      throw;
    }
    pool.stop();
  };
  const auto task = [](void* data, size_t) { (*static_cast<decltype(arrive)*>(data))(); };
  host.parallel_for(host.pool, host.threads, task, &arrive);
}

void ThreadPool::stop() {
  {
    const std::lock_guard<std::mutex> lock(mutex_);
    stopping_ = true;
    ++loops_;
  }
  wake_.notify_all();
}

void ThreadPool::parallel_for(const void* opaque, size_t count, void (*task)(void*, size_t),
                              void* data) {
  ThreadPool& pool = *static_cast<ThreadPool*>(const_cast<void*>(opaque));
  Tasks tasks(task, data);
  pool.tasks_ = &tasks;
  pool.unfinished_ = static_cast<int64_t>(count);
  for (int64_t i = 0, begin = 0; i < pool.shard_count_; ++i) {
    const int64_t end = static_cast<int64_t>(count) * (i + 1) / pool.shard_count_;
    pool.shards_[i].end = end;
    // A sequentially consistent store would wait for each shard's cache line in turn.
    pool.shards_[i].unclaimed.store(end - std::exchange(begin, end), std::memory_order_release);
  }
  ++pool.loops_;
  if (pool.sleepers_ > 0) {
    const std::lock_guard<std::mutex> lock(pool.mutex_);
    pool.wake_.notify_all();
  }
  pool.run_unclaimed_tasks(0);
  while (!spin_until([&] { return pool.unfinished_ == 0; })) std::this_thread::yield();
  tasks.rethrow();
}

void ThreadPool::run_unclaimed_tasks(int thread) {
  int64_t finished = 0;
  for (int i = 0; i < shard_count_; ++i) {
    Shard& shard = shards_[(thread + i) % shard_count_];
    if (shard.unclaimed <= 0) continue;
    for (int64_t left = shard.unclaimed--; left > 0; left = shard.unclaimed--, ++finished) {
      Tasks::run(tasks_, static_cast<size_t>(shard.end - left));
    }
  }
  if (finished) unfinished_ -= finished;
}

void ThreadPool::work(int thread) {
  for (uint64_t seen = loops_; !stopping_; seen = loops_) {
    run_unclaimed_tasks(thread);
    const auto has_news = [&] { return loops_ != seen; };
    if (spin_until(has_news)) continue;
    // While another thread finishes this kernel, the next is about to start. Sleeping now would
    // delay that one by the time that waking takes.
    while (unfinished_ > 0 && !has_news()) std::this_thread::yield();
    if (spin_until(has_news)) continue;
    std::unique_lock<std::mutex> lock(mutex_);
    ++sleepers_;
    wake_.wait(lock, has_news);
    --sleepers_;
  }
}

}  // namespace ssmrt::generation
