// Checks callers' sampling options, and packs them as the sampling kernels read them.
#pragma once

#include <unordered_map>
#include <vector>

#include "ops/sampling.h"

namespace ssmrt::generation {

// Where one sample of a step comes from.
struct SamplePlace {
  int32_t row;  // of the logits; -1 if the step does not compute it
  int32_t slot;
  int64_t position;
};

class SampleRequests {
 public:
  // With `counted_slots`, the device has a row of token counts for each slot. Most of a history
  // then crosses the bus once, so a penalty costs a step no more in a long text than in a short
  // one.
  explicit SampleRequests(int32_t token_count, int64_t counted_slots = 0)
      : token_count_(token_count), counted_slots_(counted_slots) {}

  // One request for each of `samplings` that is not null.
  void pack(const std::vector<SamplePlace>& places, const SsmrtSampling* const* samplings);
  // Call it once the device has been given the packed requests.
  void confirm_counts() { updated_.clear(); }

  // Throws InvalidArgument for options that `pack` would refuse.
  void check(const SsmrtSampling& options) const;

  int32_t count() const { return count_; }
  const std::vector<char>& bytes() const { return bytes_; }
  bool has_payload() const { return bytes_.size() > count_ * sizeof(SampleRequest); }
  bool updates_counts() const { return !updated_.empty(); }

 private:
  // The start of a history that a slot's counts hold.
  struct Counted {
    std::vector<int32_t> tokens;
    int32_t prompt_length = 0;
    uint64_t last_pack = 0;
  };

  SampleRequest request_for(const SsmrtSampling& options, const SamplePlace& place);
  int32_t use_counts(const SsmrtSampling& options, int32_t slot, SampleRequest& request);
  void collect_edits(const SsmrtSampling& options, int32_t first_token);
  int32_t append(const void* data, size_t size);

  int32_t token_count_, count_ = 0;
  std::vector<char> bytes_;
  std::vector<LogitEdit> edits_;
  std::vector<uint32_t> edit_of_;  // by token; an entry counts only if that edit names the token
  int64_t counted_slots_;
  std::unordered_map<int32_t, Counted> counted_;  // by slot
  std::vector<int32_t> updated_;                  // the slots whose updates the device lacks
  uint64_t packs_ = 0;
};

SsmrtSample sample_on_host(const float* logits, int32_t token_count, int64_t position,
                           const SsmrtSampling& options);

}  // namespace ssmrt::generation
