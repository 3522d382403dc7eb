#include "generation/sample_requests.h"

#include "core/call.h"
#include "cpu/kernels.h"

namespace ssmrt::generation {

void SampleRequests::reset(int32_t count) {
  count_ = 0;
  bytes_.assign((count + count % 2) * sizeof(int32_t), 0);
}

void SampleRequests::add(const SsmrtSampling& options, int32_t sequence, int32_t row,
                         int64_t position) {
  constexpr float kGreedyBelow = 1e-6f, kLargest = 1e30f;
  check(options);
  collect_edits(options);
  if (bytes_.size() > INT32_MAX)
    throw InvalidArgument("the batch's sampling options are too large");
  const auto offset = static_cast<int32_t>(bytes_.size());
  std::memcpy(&bytes_[count_++ * sizeof offset], &offset, sizeof offset);

  SampleRequest request{};
  request.random_key = mix_bits(mix_bits(options.seed) + position);
  request.sequence = sequence;
  request.row = row;
  const bool is_greedy = options.temperature < kGreedyBelow || options.top_k == 1;
  request.temperature = is_greedy ? 0 : std::min(options.temperature, kLargest);
  request.top_p = options.top_p;
  request.min_p = options.min_p;
  request.repetition = std::min(options.repetition_penalty, kLargest);
  request.top_k = options.top_k < token_count_ ? options.top_k : 0;
  request.logprobs = std::min(options.logprobs, token_count_);
  request.edit_count = static_cast<int32_t>(edits_.size());
  request.is_masked = options.forbidden != nullptr;
  append(&request, sizeof request);
  append(edits_.data(), edits_.size() * sizeof(LogitEdit));
  if (options.forbidden) append(options.forbidden, token_count_);
}

// Each comparison is false for a NaN.
void SampleRequests::check(const SsmrtSampling& options) const {
  const auto require = [](bool holds, const char* complaint) {
    if (!holds) throw InvalidArgument(std::string("sampling: ") + complaint);
  };
  require(options.temperature >= 0 && options.top_k >= 0,
          "temperature and top_k must not be negative");
  require(options.repetition_penalty > 0, "repetition_penalty must be above 0, and is 1 for none");
  require(options.top_p >= 0 && options.top_p <= 1 && options.min_p >= 0 && options.min_p <= 1,
          "top_p and min_p must be from 0 to 1");
  require(!std::isnan(options.presence_penalty) && !std::isnan(options.frequency_penalty),
          "a penalty is not a number");
  require(options.logprobs >= -1 && options.logprobs <= SSMRT_MAX_LOGPROBS,
          "logprobs must be from -1 to SSMRT_MAX_LOGPROBS");
  require(options.history_length == 0 || (options.history_length > 0 && options.history),
          "history must hold history_length tokens");
  require(options.bias_count == 0 ||
              (options.bias_count > 0 && options.bias_tokens && options.bias_values),
          "bias_tokens and bias_values must hold bias_count entries");
  for (int64_t i = 0; i < options.bias_count; ++i) {
    require(options.bias_tokens[i] >= 0 && options.bias_tokens[i] < token_count_,
            "a biased token is outside the vocabulary");
    require(!std::isnan(options.bias_values[i]), "a bias is not a number");
  }
}

// One edit for each token that is biased or penalised.
void SampleRequests::collect_edits(const SsmrtSampling& options) {
  edits_.clear();
  const auto edit_for = [&](int32_t token) -> LogitEdit& {
    edit_of_.resize(token_count_);
    uint32_t& place = edit_of_[token];
    if (place >= edits_.size() || edits_[place].token != token) {
      place = static_cast<uint32_t>(edits_.size());
      edits_.push_back({token, false, 0, 0});
    }
    return edits_[place];
  };
  const bool repeats = options.repetition_penalty != 1;
  const bool counts = options.presence_penalty != 0 || options.frequency_penalty != 0;
  for (int32_t i = 0; (repeats || counts) && i < options.history_length; ++i) {
    const int32_t token = options.history[i];
    const bool is_generated = i >= options.prompt_length;
    // A prompt may hold padding ids, which have no logit to penalise.
    if (token < 0 || token >= token_count_ || !(repeats || is_generated)) continue;
    LogitEdit& edit = edit_for(token);
    edit.is_repeat = repeats;
    edit.penalty += is_generated;  // a count, until the next loop
  }
  for (LogitEdit& edit : edits_) {
    if (edit.penalty)
      edit.penalty = options.presence_penalty + options.frequency_penalty * edit.penalty;
  }
  for (int64_t i = 0; i < options.bias_count; ++i) {
    edit_for(options.bias_tokens[i]).bias += options.bias_values[i];
  }
}

// Padded, so that the next request is aligned.
void SampleRequests::append(const void* data, size_t size) {
  bytes_.insert(bytes_.end(), static_cast<const char*>(data),
                static_cast<const char*>(data) + size);
  bytes_.resize(bytes_.size() + -bytes_.size() % alignof(SampleRequest));
}

SsmrtSample sample_on_host(const float* logits, int32_t token_count, int64_t position,
                           const SsmrtSampling& options) {
  SampleRequests requests(token_count);
  requests.reset(1);
  requests.add(options, 0, 0, position);
  SsmrtSample sample{};
  int32_t next_id = 0;
  Sampling sampling{};
  sampling.count = 1;
  sampling.token_count = token_count;
  sampling.requests = requests.bytes().data();
  sampling.logits = logits;
  std::vector<float> scratch(sampling.blocks() * kSampleBlock);
  sampling.scratch = scratch.data();
  sampling.next_ids = &next_id;
  sampling.samples = &sample;
  cpu::run(sampling, {nullptr, nullptr, 1});
  return sample;
}

}  // namespace ssmrt::generation
