#include "generation/sequence.h"

#include <numeric>

#include "core/api_errors.h"

namespace ssmrt::generation {
namespace {

// The last is 0, and is taken first.
std::vector<int32_t> descending(int64_t count) {
  std::vector<int32_t> numbers(count);
  std::iota(numbers.rbegin(), numbers.rend(), 0);
  return numbers;
}

}  // namespace

SequencePool::SequencePool(std::shared_ptr<Context> given)
    : context(std::move(given)),
      batches{Batch(context->device()), Batch(context->device())},
      free_slots_(descending(context->slots().rows())),
      free_pages_(descending(context->pages().rows())),
      page_users_(free_pages_.size()),
      slot_copy_(context->device(), graph::Block::kDevice, "a fork") {}

SequencePool::Lock::Lock(SequencePool& pool) : pool_(pool), lock_(pool.mutex_) {
  if (std::exchange(pool.is_locked_, true)) {
    throw InvalidArgument("a callback may only read the sequences of its context");
  }
}

Sequence::Sequence(std::shared_ptr<SequencePool> pool) : pool_(std::move(pool)) {
  if (pool_->free_slots_.empty()) {
    throw ContextFull("all " + std::to_string(context().slots().rows()) +
                      " slots of the context are in use; release a sequence, or raise `slots`");
  }
  slot_ = pool_->free_slots_.back();
  pool_->free_slots_.pop_back();
}

Sequence::~Sequence() {
  const auto lock = pool_->lock_to_read();
  rewind(0);
  pool_->free_slots_.push_back(slot_);
}

std::shared_ptr<Sequence> Sequence::fork() const {
  auto copy = std::make_shared<Sequence>(pool_);
  if (const int64_t bytes = context().slots().row_bytes(); bytes > 0 && computed > 0) {
    char* const between = pool_->slot_copy_.reserve(bytes);
    context().copy_on_device(StatePools::kOutOfPools, slot_, between);
    context().copy_on_device(StatePools::kIntoPools, copy->slot_, between);
  }
  copy->pages_.assign(pages_.begin(), pages_.begin() + pages_for(computed));
  for (const int32_t page : copy->pages_) ++pool_->page_users_[page];
  copy->computed = computed;
  copy->logits = logits;
  copy->origin = origin;
  copy->tokens_ = tokens_;
  copy->prompt_length_ = prompt_length_;
  return copy;
}

void Sequence::append(const int32_t* tokens, int32_t count) {
  if (count < 0 || (count > 0 && !tokens)) throw InvalidArgument("tokens must hold count entries");
  const SsmrtModelInfo& model = context().signature().info;
  const int64_t total = int64_t{length()} + count;
  if (const int64_t limit = context().signature().longest_sequence(); total > limit) {
    throw OutOfRange("the sequence would have " + std::to_string(total) +
                     " tokens and the model's context has room for " + std::to_string(limit));
  }
  const files::Tokens added(tokens, tokens + count);  // they may be this sequence's own
  for (const int32_t token : added) {
    if (token >= 0 && token < model.vocabulary) continue;
    throw InvalidArgument("token " + std::to_string(token) + " is outside the vocabulary (0 to " +
                          std::to_string(model.vocabulary - 1) + ")");
  }
  if (count == 0) return;
  tokens_.insert(tokens_.end(), added.begin(), added.end());
  prompt_length_ = length();
  forget_what_followed();
}

void Sequence::append_sampled(int32_t token) {
  tokens_.push_back(token);
  forget_what_followed();
}

void Sequence::truncate(int32_t kept) {
  if (kept < 0 || kept > length()) {
    throw InvalidArgument("length must be from 0 to the sequence's " + std::to_string(length()));
  }
  if (kept == length()) return;
  rewind(kept);
  tokens_.resize(kept);
  prompt_length_ = std::min(prompt_length_, kept);
  forget_what_followed();
}

void Sequence::forget_what_followed() {
  logits.clear();
  origin.reset();
}

void Sequence::rewind(int32_t most) {
  if (most < computed) {
    computed = context().slots().row_bytes() > 0 ? 0 : most;
    logits.clear();
  }
  for (; pages_.size() > pages_for(computed); pages_.pop_back()) drop_page(pages_.back());
}

// Forks share their pages. Only the last of them can be part full, and it is copied before a write.
bool Sequence::try_reserve(int64_t total) {
  const int64_t page_size = context().signature().info.page_size;
  if (page_size == 0 || total <= computed) return true;
  const size_t first = computed / page_size, count = std::max(pages_for(total), pages_.size());
  const bool is_shared = first < pages_.size() && pool_->page_users_[pages_[first]] > 1;
  if (count - pages_.size() + is_shared > pool_->free_pages_.size()) return false;
  if (is_shared) {
    const int64_t bytes = context().pages().row_bytes();
    std::vector<char> page(bytes);
    void* const copy = page.data();
    context().copy_on_host(StatePools::kOutOfPools, SSMRT_PAGES, &pages_[first], 1, &copy, bytes);
    context().copy_on_host(StatePools::kIntoPools, SSMRT_PAGES, &pool_->free_pages_.back(), 1,
                           &copy, bytes);
    drop_page(std::exchange(pages_[first], take_page()));
  }
  while (pages_.size() < count) {
    pages_.emplace_back();  // first, as it may throw
    pages_.back() = take_page();
  }
  return true;
}

void Sequence::reserve(int64_t total) {
  if (try_reserve(total)) return;
  throw ContextFull("the KV cache has no room for " + std::to_string(total) +
                    " tokens of this sequence; release another, or raise `pages` from " +
                    std::to_string(context().pages().rows()));
}

int32_t Sequence::take_page() {
  const int32_t page = pool_->free_pages_.back();
  pool_->free_pages_.pop_back();
  pool_->page_users_[page] = 1;
  return page;
}

void Sequence::drop_page(int32_t page) noexcept {
  if (--pool_->page_users_[page] == 0) pool_->free_pages_.push_back(page);
}

size_t Sequence::pages_for(int64_t total) const {
  const int64_t page_size = context().signature().info.page_size;
  return page_size ? (total + page_size - 1) / page_size : 0;
}

}  // namespace ssmrt::generation
