// A batch's sequences, packed into the graph's index inputs and the sampler's requests.
#pragma once

#include "generation/sample_requests.h"
#include "generation/signature.h"

namespace ssmrt::generation {

// It checks the sizes. The ops check the indices themselves, before the step changes any state.
class StepInputs {
 public:
  explicit StepInputs(const Signature& signature);

  // `sampled_before` says which sequences of the last step sampled a token.
  void pack(const SsmrtChunk* chunks, int32_t count, const std::vector<bool>& sampled_before);
  void bind(std::vector<Tensor>& inputs) const;

  SampleRequests requests;
  // For each token, the sequence of the last step whose sample it is, or -1. Empty if all are
  // known.
  std::vector<int32_t> sources;

 private:
  void add_tokens(const SsmrtChunk& chunk, const std::vector<bool>& sampled_before);

  const Signature& signature_;
  std::array<std::vector<int32_t>, kIndexInputs> indices_;
  int64_t table_width_ = 0;
};

}  // namespace ssmrt::generation
