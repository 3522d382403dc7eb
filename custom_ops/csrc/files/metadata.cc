#include "files/metadata.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/api_errors.h"
#include "core/call.h"

namespace ssmrt::files {
namespace {

using Json = nlohmann::ordered_json;

FileError damaged(const std::string& key) {
  return FileError("the model's metadata is damaged (" + key + "); export it again");
}

// Leaves `to` as it is if the member is absent or null.
template <class T>
void read_member(const Json& object, const char* key, T& to) {
  if (const auto found = object.find(key); found != object.end() && !found->is_null()) {
    found->get_to(to);
  }
}

// A count too large for an int32 is as good as the largest.
void read_count(const Json& object, const char* key, int32_t& to) {
  double count = to;
  read_member(object, key, count);
  if (count < 0) throw damaged(key);
  to = static_cast<int32_t>(std::min<double>(count, INT32_MAX));
}

void read_defaults(const Json& object, GenerationDefaults& defaults) {
  read_member(object, "temperature", defaults.temperature);
  read_member(object, "top_p", defaults.top_p);
  read_member(object, "min_p", defaults.min_p);
  read_member(object, "repetition_penalty", defaults.repetition_penalty);
  read_count(object, "top_k", defaults.top_k);
}

void read_rules(const Json& object, GenerationRules& rules) {
  std::vector<Tokens> banned;
  read_member(object, "banned_sequences", banned);
  read_member(object, "sequence_bias", rules.sequence_bias);
  for (const Tokens& tokens : banned) rules.sequence_bias.emplace_back(tokens, -INFINITY);
  read_member(object, "banned_first", rules.banned_first);
  read_count(object, "no_repeat_ngram_size", rules.no_repeat_ngram_size);
  read_count(object, "min_new_tokens", rules.min_new_tokens);
  read_count(object, "min_length", rules.min_length);
  read_count(object, "max_new_tokens", rules.max_new_tokens);
  read_count(object, "max_length", rules.max_length);
}

bool names_only_real_tokens(const LanguageMetadata& language) {
  const auto are_real = [&](const Tokens& tokens) {
    return std::all_of(tokens.begin(), tokens.end(),
                       [&](int32_t token) { return token >= 0 && token < language.token_count; });
  };
  const auto& biased = language.rules.sequence_bias;
  return are_real(language.end_tokens) && are_real(language.rules.banned_first) &&
         std::all_of(biased.begin(), biased.end(), [&](const auto& entry) {
           return !entry.first.empty() && are_real(entry.first);
         });
}

}  // namespace

void check_versions(const Metadata& metadata) {
  const auto require_first = [](const std::string& key, const std::string& version) {
    if (version == "1") return;
    throw Unsupported("the model has version " + version.substr(0, 20) + " of " + key +
                      " and this ssmrt reads up to 1; upgrade ssmrt or export the model again");
  };
  for (const auto& [key, value] : metadata) {
    if (key == "ssmrt.format_version") require_first(key, value);
    if (key != "ssmrt.checksums" && key != "ssmrt.module") continue;
    try {
      require_first(key, std::to_string(Json::parse(value).value("version", int64_t{1})));
    } catch (const Json::exception&) {
      throw damaged(key);
    }
  }
}

LanguageMetadata read_language(const Metadata& metadata) try {
  LanguageMetadata language;
  const auto entry = metadata.find(kLanguageKey);
  if (entry == metadata.end()) return language;
  const Json object = Json::parse(entry->second);
  read_member(object, "family", language.family);
  read_member(object, "fingerprint", language.fingerprint);
  read_member(object, "tokenizer", language.tokenizer);
  read_member(object, "chat_template", language.chat_template);
  read_count(object, "token_count", language.token_count);
  read_count(object, "context_limit", language.context_limit);
  read_member(object, "end_tokens", language.end_tokens);
  if (object.contains("defaults")) read_defaults(object["defaults"], language.defaults);
  if (object.contains("rules")) read_rules(object["rules"], language.rules);
  if (language.token_count < 1 || !names_only_real_tokens(language)) throw damaged(kLanguageKey);
  return language;
} catch (const Json::exception&) {
  throw damaged(kLanguageKey);
}

}  // namespace ssmrt::files
