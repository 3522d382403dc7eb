// Sequences that the library keeps: each has its tokens, a slot, and pages of the KV cache.
#pragma once

#include <optional>

#include "files/state_file.h"
#include "generation/context.h"

namespace ssmrt::generation {

// A context's slots and pages, as its sequences share them.
class SequencePool {
 public:
  explicit SequencePool(std::shared_ptr<Context> context);
  ~SequencePool() { context->drain(); }

  // Every use of the pool or of a sequence holds one of these. Only a reader may come from within a
  // callback.
  std::unique_lock<std::recursive_mutex> lock_to_read() { return std::unique_lock(mutex_); }
  class Lock {
   public:
    explicit Lock(SequencePool& pool);
    ~Lock() { pool_.is_locked_ = false; }

   private:
    SequencePool& pool_;
    std::unique_lock<std::recursive_mutex> lock_;
  };

  const std::shared_ptr<Context> context;
  std::array<Batch, 2> batches;

 private:
  friend class Sequence;

  std::recursive_mutex mutex_;
  bool is_locked_ = false;
  // Both lists have room for all, so giving one back cannot fail.
  std::vector<int32_t> free_slots_, free_pages_;
  std::vector<int32_t> page_users_;
  graph::Block slot_copy_;
};

class Sequence {
 public:
  // Throws ContextFull if no slot is free.
  explicit Sequence(std::shared_ptr<SequencePool> pool);
  Sequence(const Sequence&) = delete;
  ~Sequence();

  std::shared_ptr<Sequence> fork() const;

  // Changes nothing if it throws.
  void append(const int32_t* tokens, int32_t count);
  void append_sampled(int32_t token);
  void truncate(int32_t length);

  // Leaves at most `length` tokens computed, which for a recurrent model means none.
  void rewind(int32_t length);
  // Makes pages that it may write for `length` tokens. Returns false if there are too few.
  bool try_reserve(int64_t length);
  void reserve(int64_t length);

  SequencePool& pool() const { return *pool_; }
  Context& context() const { return *pool_->context; }
  const files::Tokens& tokens() const { return tokens_; }
  int32_t length() const { return static_cast<int32_t>(tokens_.size()); }
  int32_t prompt_length() const { return prompt_length_; }
  int32_t slot() const { return slot_; }
  const std::vector<int32_t>& pages() const { return pages_; }

  int32_t computed = 0;       // the tokens that its slot and pages hold, once steps in flight end
  std::vector<float> logits;  // of the next token, if all tokens are computed and they were kept
  // The file that it came from, without the tensors' bytes, until its tokens change.
  std::optional<files::SavedState> origin;

 private:
  void forget_what_followed();
  int32_t take_page();
  void drop_page(int32_t page) noexcept;
  size_t pages_for(int64_t length) const;

  const std::shared_ptr<SequencePool> pool_;
  int32_t slot_;
  std::vector<int32_t> pages_;
  files::Tokens tokens_;
  int32_t prompt_length_ = 0;  // the tokens before the reply that is being generated
};

}  // namespace ssmrt::generation
