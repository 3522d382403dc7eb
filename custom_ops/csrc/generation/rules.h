// A checkpoint's generation rules as logit biases, equal to runtime/engine/sampling/rules.py.
#pragma once

#include "files/metadata.h"

namespace ssmrt::generation {

// Whether the biases change from one token to the next.
bool depend_on_tokens(const files::GenerationRules& rules);

// Adds the bias on each token that may follow `tokens`, the prompt and the reply so far.
void add_rule_biases(const files::LanguageMetadata& model, const files::Tokens& tokens,
                     int32_t prompt_length, files::Tokens& biased, std::vector<float>& values);

}  // namespace ssmrt::generation
