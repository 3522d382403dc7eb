// Checks callers' sampling options, and packs them as the sampling kernels read them.
#pragma once

#include <vector>

#include "ops/sampling.h"

namespace ssmrt::generation {

class SampleRequests {
 public:
  explicit SampleRequests(int32_t token_count) : token_count_(token_count) {}

  // Starts again, with room for the offsets of `count` requests.
  void reset(int32_t count);
  // Asks for the token at `position` of sequence number `sequence`, from this row of the logits.
  void add(const SsmrtSampling& options, int32_t sequence, int32_t row, int64_t position);

  // Throws InvalidArgument for options that `add` would refuse.
  void check(const SsmrtSampling& options) const;

  int32_t count() const { return count_; }
  const std::vector<char>& bytes() const { return bytes_; }

 private:
  void collect_edits(const SsmrtSampling& options);
  void append(const void* data, size_t size);

  int32_t token_count_, count_ = 0;
  std::vector<char> bytes_;
  std::vector<LogitEdit> edits_;
  std::vector<uint32_t> edit_of_;  // by token; an entry counts only if that edit names the token
};

SsmrtSample sample_on_host(const float* logits, int32_t token_count, int64_t position,
                           const SsmrtSampling& options);

}  // namespace ssmrt::generation
