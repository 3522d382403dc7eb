#include "capi/internal.h"
#include "capi/status.h"
#include "core/json.h"
#include "generation/model.h"

namespace ssmrt {
namespace {

std::string describe(const std::map<std::string, int>& counts) {
  const auto member = [](const auto& entry) {
    return json::quoted(entry.first) + ": " + std::to_string(entry.second);
  };
  return "{" + json::joined(counts, member) + "}";
}

std::string describe(const graph::Variant& variant) {
  std::map<std::string, int> steps;
  for (const graph::Step& step : variant.program.steps) ++steps[name_of(step)];
  return R"({"steps": )" + describe(steps) + R"(, "fusions": )" + describe(variant.matches) + "}";
}

std::string describe(const graph::Compiled& compiled) {
  return R"({"packed_bytes": )" + std::to_string(compiled.weights.packed_bytes()) +
         R"(, "many_tokens": )" + describe(compiled.many) + R"(, "few_tokens": )" +
         describe(compiled.few) + R"(, "replays": )" + std::to_string(compiled.replays) +
         R"(, "arena_bytes": )" + std::to_string(compiled.arena_bytes) + "}";
}

}  // namespace
}  // namespace ssmrt

SsmrtStatus ssmrt_model_report(const SsmrtModel* model, void (*receive)(const char* json)) {
  using namespace ssmrt;
  return status_of([&] {
    const auto executor = required(model, "model").model->executor();
    required(receive, "receive")(describe(executor->compiled()).c_str());
  });
}
