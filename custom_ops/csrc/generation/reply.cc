#include "generation/reply.h"

#include <random>

#include "core/api_errors.h"
#include "generation/rules.h"

namespace ssmrt::generation {

SsmrtRequest default_request(const Sequence& sequence) {
  const files::LanguageMetadata& model = sequence.context().signature().language;
  SsmrtRequest request{};
  SsmrtSampling& sampling = request.sampling = SSMRT_SAMPLING_GREEDY;
  std::random_device entropy;
  sampling.seed = std::uniform_int_distribution<uint64_t>()(entropy);
  sampling.temperature = model.defaults.temperature;
  sampling.top_k = model.defaults.top_k;
  sampling.top_p = model.defaults.top_p;
  sampling.min_p = model.defaults.min_p;
  sampling.repetition_penalty = model.defaults.repetition_penalty;
  request.max_tokens = 256;
  const int32_t room = model.rules.max_length - sequence.length();
  for (const int32_t most : {model.rules.max_new_tokens, room}) {
    if (most > 0) request.max_tokens = std::min(request.max_tokens, most);
  }
  return request;
}

Reply::Reply(SsmrtRequest& request, Sequence& sequence)
    : request_(request),
      sequence_(sequence),
      model_(sequence.context().signature().language),
      asked_(request.sampling) {
  const Signature& signature = sequence.context().signature();
  if (request.max_tokens < 0) throw InvalidArgument("max_tokens must not be negative");
  SampleRequests(static_cast<int32_t>(signature.info.token_count)).check(asked_);
  const int32_t room = signature.longest_sequence() - sequence.length();
  if (room == 0 && request.max_tokens > 0) {
    throw OutOfRange("the sequence fills the model's context of " +
                     std::to_string(sequence.length()) + " tokens; truncate it");
  }
  limit_ = std::min(request.max_tokens, room);
  const bool penalises =
      asked_.repetition_penalty != 1 || asked_.presence_penalty || asked_.frequency_penalty;
  may_run_ahead_ = !(penalises || asked_.allowed || depend_on_tokens(model_.rules));
  if (limit_ == 0) request.finish_reason = SSMRT_FINISH_LENGTH;
}

const SsmrtSampling* Reply::sampling() {
  biased_.assign(asked_.bias_tokens, asked_.bias_tokens + asked_.bias_count);
  biases_.assign(asked_.bias_values, asked_.bias_values + asked_.bias_count);
  add_rule_biases(model_, sequence_.tokens(), sequence_.prompt_length(), biased_, biases_);
  sampling_ = asked_;
  sampling_.history = sequence_.tokens().data();
  sampling_.history_length = sequence_.length();
  sampling_.prompt_length = sequence_.prompt_length();
  sampling_.bias_tokens = biased_.data();
  sampling_.bias_values = biases_.data();
  sampling_.bias_count = static_cast<int64_t>(biased_.size());
  return &sampling_;
}

void Reply::take(const SsmrtSample& sample) {
  if (sample.token == SSMRT_LOGITS_NOT_FINITE) throw logits_not_finite();
  if (sample.token < 0) {
    throw std::runtime_error("the biases, the mask and the model's rules leave no token to choose");
  }
  sequence_.append_sampled(sample.token);
  ++request_.generated;
  const bool is_stopped = request_.on_token && request_.on_token(request_.user, &sample);
  const files::Tokens& ends = model_.end_tokens;
  if (!request_.ignore_end_tokens && std::count(ends.begin(), ends.end(), sample.token)) {
    request_.finish_reason = SSMRT_FINISH_END;
  } else if (is_stopped) {
    request_.finish_reason = SSMRT_FINISH_STOPPED;
  } else if (request_.generated == limit_) {
    request_.finish_reason = SSMRT_FINISH_LENGTH;
  }
}

std::runtime_error logits_not_finite() {
  return std::runtime_error(
      "the model's logits are not finite; if it is an fp16 export, try bf16 or fp32");
}

}  // namespace ssmrt::generation
