#include "compiler/options.h"

#include <charconv>

#include "compiler/fusion.h"
#include "compiler/module/rules.h"

namespace ssmrt::graph {
namespace {

int64_t read_number(const std::string& key, const std::string& value, int64_t most) {
  int64_t number = -1;
  const char* const end = value.data() + value.size();
  if (std::from_chars(value.data(), end, number).ptr != end || number < 0 || number > most) {
    throw InvalidArgument(key + " must be from 0 to " + std::to_string(most) + ", not '" + value +
                          "'");
  }
  return number;
}

std::set<std::string> read_rules(const std::string& value) {
  std::vector<std::string> known = rule_names();
  for (const std::string& rule : module::rule_names()) {
    if (!std::count(known.begin(), known.end(), rule)) known.push_back(rule);
  }
  if (value == "all") return {known.begin(), known.end()};
  std::set<std::string> rules;
  for (size_t first = 0; first < value.size();) {
    const std::string name = value.substr(first, value.find('+', first) - first);
    if (std::find(known.begin(), known.end(), name) == known.end()) {
      std::string message =
          "there is no fusion rule '" + name + "'; use all, or join with + any of";
      for (const std::string& rule : known) message += " " + rule;
      throw InvalidArgument(message);
    }
    rules.insert(name);
    first += name.size() + 1;
  }
  return rules;
}

}  // namespace

void Options::set(const std::string& key, const std::string& value) {
  if (key == "without") {
    without = read_rules(value);
  } else if (key == "few_tokens") {
    few_tokens = read_number(key, value, 1024);
    is_few_tokens_given = true;
  } else if (key == "replay") {
    replay = read_number(key, value, 1) != 0;
  } else if (key == "replay_prompts") {
    replay_prompts = read_number(key, value, 1) != 0;
  } else if (key == "defer_state") {
    defer_state = read_number(key, value, INT32_MAX);
  } else if (key == "overlap") {
    overlap = read_number(key, value, 1) != 0;
  } else if (key == "persistent") {
    persistent = read_number(key, value, 1) != 0;
  } else if (key == "front_end") {
    if (value != "language" && value != "module") {
      throw InvalidArgument("front_end must be language or module, not '" + value + "'");
    }
    front_end = value == "module" ? FrontEnd::kModule : FrontEnd::kLanguage;
  } else if (key == "whole") {
    whole = read_number(key, value, 1) != 0;
  } else if (key == "least_nodes") {
    least_nodes = read_number(key, value, INT32_MAX);
  } else if (key == "max_run_bytes") {
    max_run_bytes = read_number(key, value, INT64_MAX);
  } else if (key == "trace") {
    trace = value;
  } else {
    throw InvalidArgument(
        "there is no option '" + key +
        "'; use without, few_tokens, replay, replay_prompts, defer_state, overlap, "
        "trace, persistent, front_end, whole, least_nodes or max_run_bytes");
  }
}

}  // namespace ssmrt::graph
