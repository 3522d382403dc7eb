#pragma once

#include "generation/sequence.h"

// Sequences choose their own slots and pages, so a context serves either them or batches.
struct SsmrtContext {
  explicit SsmrtContext(std::shared_ptr<ssmrt::generation::Context> context)
      : context_(std::move(context)) {}

  std::shared_ptr<ssmrt::generation::Context> for_batches() {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (pool_) throw ssmrt::InvalidArgument("this context serves sequences; create another");
    serves_batches_ = true;
    return context_;
  }

  std::shared_ptr<ssmrt::generation::SequencePool> for_sequences() {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (serves_batches_)
      throw ssmrt::InvalidArgument("this context serves batches; create another");
    if (!pool_) pool_ = std::make_shared<ssmrt::generation::SequencePool>(context_);
    return pool_;
  }

 private:
  const std::shared_ptr<ssmrt::generation::Context> context_;
  std::mutex mutex_;
  std::shared_ptr<ssmrt::generation::SequencePool> pool_;
  bool serves_batches_ = false;
};
