// The execution contexts of one compiled graph: as many as have ever been busy at once.
#pragma once

#include <list>
#include <memory>
#include <mutex>

namespace ssmrt::graph {

template <class Context>
class ContextPool {
 public:
  // A context that is the caller's until the lock is released. It is the first that is free, so
  // that a lone caller always finds its captured graphs.
  template <class... Arguments>
  std::pair<Context*, std::unique_lock<std::mutex>> take(Arguments&... for_a_new_one) {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (Kept& kept : all_) {
      std::unique_lock<std::mutex> busy(kept.busy, std::try_to_lock);
      if (busy) return {kept.context.get(), std::move(busy)};
    }
    auto context = std::make_unique<Context>(for_a_new_one...);
    Kept& kept = all_.emplace_back();
    kept.context = std::move(context);
    return {kept.context.get(), std::unique_lock<std::mutex>(kept.busy)};
  }

  void release_idle() {
    const std::lock_guard<std::mutex> lock(mutex_);
    all_.remove_if(
        [](Kept& kept) { return bool(std::unique_lock<std::mutex>(kept.busy, std::try_to_lock)); });
  }

 private:
  struct Kept {
    std::unique_ptr<Context> context;
    std::mutex busy;
  };

  std::mutex mutex_;
  std::list<Kept> all_;
};

}  // namespace ssmrt::graph
