#include "generation/sample_requests.h"

#include <utility>

#include "core/call.h"
#include "cpu/kernels.h"

namespace ssmrt::generation {
namespace {

// A history's last tokens go as edits, since they may be drafts. The counts take the others in
// batches of at least this many.
constexpr int32_t kUncountedTokens = 32;

bool penalises(const SsmrtSampling& options) {
  return options.repetition_penalty != 1 || options.presence_penalty || options.frequency_penalty;
}

}  // namespace

void SampleRequests::pack(const std::vector<SamplePlace>& places,
                          const SsmrtSampling* const* samplings) {
  count_ = static_cast<int32_t>(places.size() -
                                std::count(samplings, samplings + places.size(), nullptr));
  bytes_.assign(count_ * sizeof(SampleRequest), 0);
  for (const int32_t slot : std::exchange(updated_, {})) counted_.erase(slot);
  ++packs_;
  for (int32_t sample = 0, number = 0; number < count_; ++sample) {
    if (!samplings[sample]) continue;
    const SamplePlace& place = places[sample];
    if (place.row < 0) throw InvalidArgument("sampling needs an output row for each sample");
    SampleRequest request = request_for(*samplings[sample], place);
    request.sample = sample;
    std::memcpy(&bytes_[number++ * sizeof request], &request, sizeof request);
  }
}

SampleRequest SampleRequests::request_for(const SsmrtSampling& options, const SamplePlace& place) {
  constexpr float kGreedyBelow = 1e-6f, kLargest = 1e30f;
  check(options);
  SampleRequest request{};
  request.random_key = mix_bits(mix_bits(options.seed) + place.position + options.position_offset);
  request.row = place.row;
  const bool is_greedy = options.temperature < kGreedyBelow || options.top_k == 1;
  request.temperature = is_greedy ? 0 : std::min(options.temperature, kLargest);
  request.top_p = options.top_p;
  request.min_p = options.min_p;
  request.repetition = std::min(options.repetition_penalty, kLargest);
  request.presence = options.presence_penalty;
  request.frequency = options.frequency_penalty;
  request.top_k = options.top_k < token_count_ ? options.top_k : 0;
  request.logprobs = std::min(options.logprobs, token_count_);
  request.counts_row = -1;
  collect_edits(options, penalises(options) ? use_counts(options, place.slot, request)
                                            : options.history_length);
  request.edits = {append(edits_.data(), edits_.size() * sizeof(LogitEdit)),
                   static_cast<int32_t>(edits_.size())};
  const int32_t mask_bytes = options.allowed ? (token_count_ + 7) / 8 : 0;
  request.allowed = {append(options.allowed, mask_bytes), mask_bytes};
  return request;
}

// Returns how many tokens of the history the slot's counts will hold. The caller may give any
// history with any slot, so what was counted is compared with it.
int32_t SampleRequests::use_counts(const SsmrtSampling& options, int32_t slot,
                                   SampleRequest& request) {
  if (slot < 0 || slot >= counted_slots_) return 0;
  auto& [tokens, prompt_length, last_pack] = counted_[slot];
  const bool may_update = std::exchange(last_pack, packs_) != packs_;
  if (prompt_length != options.prompt_length ||
      tokens.size() > static_cast<size_t>(options.history_length) ||
      !std::equal(tokens.begin(), tokens.end(), options.history)) {
    if (!may_update) return 0;
    tokens.clear();
    prompt_length = options.prompt_length;
  }
  const auto counted = static_cast<int32_t>(tokens.size());
  const int32_t added = options.history_length - kUncountedTokens - counted;
  if (may_update && added >= kUncountedTokens) {
    const int32_t* const first = options.history + counted;
    updated_.push_back(slot);
    tokens.insert(tokens.end(), first, first + added);
    request.uncounted = {append(first, added * sizeof(int32_t)), added};
    request.counted = counted;
    request.prompt_length = prompt_length;
  }
  if (!tokens.empty()) request.counts_row = slot;
  return static_cast<int32_t>(tokens.size());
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

// One edit for each token that is biased, or is in the history from `first_token` on.
void SampleRequests::collect_edits(const SsmrtSampling& options, int32_t first_token) {
  edits_.clear();
  const auto edit_for = [&](int32_t token) -> LogitEdit& {
    edit_of_.resize(token_count_);
    uint32_t& place = edit_of_[token];
    if (place >= edits_.size() || edits_[place].token != token) {
      place = static_cast<uint32_t>(edits_.size());
      edits_.push_back({token, 0, 0});
    }
    return edits_[place];
  };
  for (int32_t i = first_token; i < options.history_length; ++i) {
    const int32_t token = options.history[i];
    if (token < 0 || token >= token_count_) continue;  // a prompt may hold padding ids
    TokenCount& count = edit_for(token).count;
    count = i < options.prompt_length ? count | kInPrompt : count + 1;
  }
  for (int64_t i = 0; i < options.bias_count; ++i) {
    edit_for(options.bias_tokens[i]).bias += options.bias_values[i];
  }
}

// Returns its offset. It is padded, so that the whole can be copied in wide words.
int32_t SampleRequests::append(const void* data, size_t size) {
  const size_t offset = bytes_.size();
  if (offset + size > INT32_MAX)
    throw InvalidArgument("the batch's sampling options are too large");
  bytes_.insert(bytes_.end(), static_cast<const char*>(data),
                static_cast<const char*>(data) + size);
  bytes_.resize(bytes_.size() + -bytes_.size() % alignof(SampleRequest));
  return static_cast<int32_t>(offset);
}

SsmrtSample sample_on_host(const float* logits, int32_t token_count, int64_t position,
                           const SsmrtSampling& options) {
  SampleRequests requests(token_count);
  const SsmrtSampling* const samplings[] = {&options};
  requests.pack({{0, 0, position}}, samplings);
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
