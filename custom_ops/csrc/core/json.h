// Writing the JSON in which the library reports to its callers.
#pragma once

#include <string>
#include <string_view>

namespace ssmrt::json {

inline std::string quoted(std::string_view text) {
  std::string json = "\"";
  for (char letter : text) {
    if (letter == '"' || letter == '\\') json += '\\';
    json += static_cast<unsigned char>(letter) < ' ' ? ' ' : letter;
  }
  return json + '"';
}

inline const char* boolean(bool value) { return value ? "true" : "false"; }

// `to_json` of each item, with commas between.
template <class Items, class ToJson>
std::string joined(const Items& items, const ToJson& to_json) {
  std::string json;
  for (const auto& item : items) json += (json.empty() ? "" : ", ") + to_json(item);
  return json;
}

}  // namespace ssmrt::json
