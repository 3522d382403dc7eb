#include "generation/rules.h"

#include <algorithm>
#include <cmath>

namespace ssmrt::generation {

bool depend_on_tokens(const files::GenerationRules& rules) {
  return !rules.banned_first.empty() || rules.min_length || rules.min_new_tokens ||
         rules.no_repeat_ngram_size ||
         std::any_of(rules.sequence_bias.begin(), rules.sequence_bias.end(),
                     [](const auto& entry) { return entry.first.size() > 1; });
}

void add_rule_biases(const files::LanguageMetadata& model, const files::Tokens& tokens,
                     int32_t prompt_length, files::Tokens& biased, std::vector<float>& values) {
  const files::GenerationRules& rules = model.rules;
  const auto length = static_cast<int64_t>(tokens.size());
  const auto add = [&](int32_t token, float bias) {
    if (token >= model.token_count) return;  // a prompt may hold padding ids, which have no logit
    biased.push_back(token);
    values.push_back(bias);
  };
  // Biases the last token of `run` if the sequence ends with its others.
  const auto add_if_completed = [&](const int32_t* run, int64_t size, float bias) {
    if (size - 1 <= length && std::equal(run, run + size - 1, tokens.end() - (size - 1))) {
      add(run[size - 1], bias);
    }
  };
  for (const auto& [run, bias] : rules.sequence_bias) {
    add_if_completed(run.data(), static_cast<int64_t>(run.size()), bias);
  }
  if (const int64_t size = rules.no_repeat_ngram_size) {
    for (int64_t at = 0; at + size <= length; ++at) add_if_completed(&tokens[at], size, -INFINITY);
  }
  if (length == prompt_length) {
    for (const int32_t token : rules.banned_first) add(token, -INFINITY);
  }
  if (length < rules.min_length || length - prompt_length < rules.min_new_tokens) {
    for (const int32_t token : model.end_tokens) add(token, -INFINITY);
  }
}

}  // namespace ssmrt::generation
