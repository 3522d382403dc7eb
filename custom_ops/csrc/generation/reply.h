// A request while it runs: how its next token is sampled, and what becomes of that token.
#pragma once

#include "generation/sequence.h"

namespace ssmrt::generation {

// The model's own settings for a reply to `sequence`. The caller adds the handle.
SsmrtRequest default_request(const Sequence& sequence);

class Reply {
 public:
  // Throws for a request that cannot run. Its results go to `request`.
  Reply(SsmrtRequest& request, Sequence& sequence);

  int32_t tokens_left() const { return request_.finish_reason ? 0 : limit_ - request_.generated; }
  // Whether the token after the next can be sampled before the host has seen the next.
  bool may_run_ahead() const { return may_run_ahead_; }

  // For the next token. It lasts until this is called again or the sequence changes.
  const SsmrtSampling* sampling();
  // Appends the token and tells the caller. Throws if sampling found none.
  void take(const SsmrtSample& sample);

 private:
  SsmrtRequest& request_;
  Sequence& sequence_;
  const files::LanguageMetadata& model_;
  const SsmrtSampling asked_;
  int32_t limit_;
  bool may_run_ahead_;
  SsmrtSampling sampling_;
  files::Tokens biased_;
  std::vector<float> biases_;
};

std::runtime_error logits_not_finite();

}  // namespace ssmrt::generation
