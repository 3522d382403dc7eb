// What export stores in a file's ONNX metadata. runtime/format/metadata.py defines it.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace ssmrt::files {

using Metadata = std::map<std::string, std::string>;
using Tokens = std::vector<int32_t>;

inline constexpr const char* kLanguageKey = "ssmrt.language_model";

// Throws Unsupported if a later release wrote any part in a format that this one does not know.
void check_versions(const Metadata& metadata);

struct GenerationDefaults {
  float temperature = 1, top_p = 1, min_p = 0, repetition_penalty = 1;
  int32_t top_k = 0;
};

// What the checkpoint asks of every reply. A length of 0 asks nothing.
struct GenerationRules {
  std::vector<std::pair<Tokens, float>> sequence_bias;  // minus infinity bans a sequence
  Tokens banned_first;
  int32_t no_repeat_ngram_size = 0;
  int32_t min_new_tokens = 0, min_length = 0, max_new_tokens = 0, max_length = 0;
};

// The defaults are those of a graph without metadata.
struct LanguageMetadata {
  std::string family, fingerprint;
  std::string tokenizer, chat_template;  // empty if it has none
  int32_t token_count = 0, context_limit = 0;
  Tokens end_tokens;
  GenerationDefaults defaults;
  GenerationRules rules;
};

// Throws FileError if the entry is damaged.
LanguageMetadata read_language(const Metadata& metadata);

}  // namespace ssmrt::files
