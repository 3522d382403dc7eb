#include <cmath>
#include <string>

#include "capi/internal.h"
#include "core/json.h"
#include "tune/tuner.h"

namespace ssmrt {
namespace {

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
    case Declined::kLibrary:
      return "library";
  }
  return "";
}

std::string to_json(const Offer& offer, const std::vector<tune::Timing>& timings) {
  std::string text = R"({"name": )" + json::quoted(offer.name);
  if (offer.declined)
    return text + R"(, "declined": )" + json::quoted(reason(*offer.declined)) + "}";
  for (const auto& [kernel, microseconds] : timings) {
    if (kernel != offer.name) continue;
    if (!microseconds) return text + R"(, "wrong": true})";
    return text + R"(, "nanoseconds": )" + std::to_string(std::llround(1e3 * *microseconds)) + "}";
  }
  return text + "}";
}

std::string to_json(const tune::Choice& choice) {
  const std::string candidates = json::joined(
      choice.offers, [&](const Offer& offer) { return to_json(offer, choice.timings); });
  return R"({"op": )" + json::quoted(choice.op) + R"(, "bucket": )" + json::quoted(choice.bucket) +
         R"(, "kernel": )" + json::quoted(choice.kernel) + R"(, "heuristic": )" +
         json::quoted(choice.heuristic) + R"(, "tuned": )" +
         json::boolean(!choice.timings.empty()) + R"(, "candidates": [)" + candidates + "]}";
}

}  // namespace
}  // namespace ssmrt

void ssmrt_begin_kernel_log(int32_t tune) { ssmrt::tune::begin_kernel_log(tune != 0); }

const char* ssmrt_end_kernel_log(void) {
  thread_local std::string json;
  const ssmrt::tune::KernelLog log = ssmrt::tune::end_kernel_log();
  const std::string choices =
      ssmrt::json::joined(log.choices, [](const auto& choice) { return ssmrt::to_json(choice); });
  json = R"({"choices": [)" + choices + R"(], "cache_error": )" +
         ssmrt::json::quoted(log.cache_error) + "}";
  return json.c_str();
}

void ssmrt_prefer_kernel(const char* name) { ssmrt::tune::prefer_kernel(name ? name : ""); }
