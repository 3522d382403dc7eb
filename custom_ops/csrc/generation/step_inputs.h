// A batch's sequences, packed into the graph's index inputs and the places of its samples.
#pragma once

#include "generation/rings.h"
#include "generation/sample_requests.h"

namespace ssmrt::generation {

// When a step uses the rings without drafts, and when it is padded.
struct PackingRules {
  int64_t defer_from;  // this many short sequences defer the writing of their states; 0 for never
  bool pads_short, pads_mixed;
};

// It checks the sizes. The ops check the indices themselves, before the step changes any state.
class StepInputs {
 public:
  StepInputs(const Signature& signature, const Rings& rings, const PackingRules& rules);

  // `samples_before` has, for each chunk of the last step, the number of the sample that continues
  // it, or -1.
  void pack(const SsmrtChunk* chunks, int32_t count, const std::vector<int32_t>& samples_before);
  // A step without tokens, which only writes the states of these cursors.
  void pack_flush(const std::vector<RingCursor>& flushes);
  void bind(std::vector<Tensor>& inputs) const;
  // Null if the step neither uses the rings nor is padded. Its chunks then keep their order.
  const Packing* packing() const { return is_packed_ ? &packing_ : nullptr; }

  // For each sample: where it comes from, and its chunk's options for it or null.
  std::vector<SamplePlace> places;
  std::vector<const SsmrtSampling*> samplings;
  // For each token, the sample of the last step that it is, or -1. Empty if all are known.
  std::vector<int32_t> sources;
  // For each chunk, in the caller's order.
  std::vector<RingCursor> cursors;
  std::vector<std::pair<int32_t, int32_t>> token_ranges;
  int32_t token_count = 0, output_rows = 0;  // without padding

 private:
  void start();
  bool is_short(const SsmrtChunk& chunk) const;
  bool choose_packing(const SsmrtChunk* chunks, int32_t count, int64_t tokens);
  void add_tokens(const SsmrtChunk& chunk, const std::vector<int32_t>& samples_before);
  void add_sequence(int32_t slot, int32_t past_length, const int32_t* pages, int32_t page_count);
  void add_outputs(const SsmrtChunk& chunk, int32_t end);
  void pad();

  const Signature& signature_;
  const Rings& rings_;
  const PackingRules rules_;
  std::array<std::vector<int32_t>, kIndexInputs> indices_;
  int64_t table_width_ = 0;
  Packing packing_;
  bool is_packed_ = false;
};

}  // namespace ssmrt::generation
