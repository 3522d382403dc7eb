#include <cmath>
#include <string>

#include "capi/ssmrt.h"
#include "tune/tuner.h"

namespace ssmrt {
namespace {

std::string json_text(std::string_view text) {
  std::string json = "\"";
  for (char letter : text) {
    if (letter == '"' || letter == '\\') json += '\\';
    json += static_cast<unsigned char>(letter) < ' ' ? ' ' : letter;
  }
  return json + '"';
}

const char* reason(Declined declined) {
  switch (declined) {
    case Declined::kType:
      return "type";
    case Declined::kShape:
      return "shape";
    case Declined::kOption:
      return "option";
    case Declined::kTooSmall:
      return "too small";
    case Declined::kTooLarge:
      return "too large";
    case Declined::kAlignment:
      return "alignment";
    case Declined::kArchitecture:
      return "architecture";
  }
  return "";
}

std::string to_json(const Offer& offer, const std::vector<tune::Timing>& timings) {
  std::string json = R"({"name": )" + json_text(offer.name);
  if (offer.declined) return json + R"(, "declined": )" + json_text(reason(*offer.declined)) + "}";
  for (const auto& [kernel, microseconds] : timings) {
    if (kernel != offer.name) continue;
    if (!microseconds) return json + R"(, "wrong": true})";
    return json + R"(, "nanoseconds": )" + std::to_string(std::llround(1e3 * *microseconds)) + "}";
  }
  return json + "}";
}

std::string to_json(const tune::Choice& choice) {
  std::string candidates;
  for (const Offer& offer : choice.offers) {
    candidates += (candidates.empty() ? "" : ", ") + to_json(offer, choice.timings);
  }
  return R"({"op": )" + json_text(choice.op) + R"(, "bucket": )" + json_text(choice.bucket) +
         R"(, "kernel": )" + json_text(choice.kernel) + R"(, "heuristic": )" +
         json_text(choice.heuristic) + R"(, "tuned": )" +
         (choice.timings.empty() ? "false" : "true") + R"(, "candidates": [)" + candidates + "]}";
}

}  // namespace
}  // namespace ssmrt

void ssmrt_begin_survey(int32_t tune) { ssmrt::tune::begin_survey(tune != 0); }

const char* ssmrt_end_survey(void) {
  thread_local std::string json;
  const ssmrt::tune::Survey survey = ssmrt::tune::end_survey();
  std::string choices;
  for (const ssmrt::tune::Choice& choice : survey.choices) {
    choices += (choices.empty() ? "" : ", ") + ssmrt::to_json(choice);
  }
  json = R"({"choices": [)" + choices + R"(], "cache_error": )" +
         ssmrt::json_text(survey.cache_error) + "}";
  return json.c_str();
}

void ssmrt_prefer_kernel(const char* name) { ssmrt::tune::prefer_kernel(name ? name : ""); }
