#include "capi/internal.h"
#include "capi/status.h"
#include "core/json.h"
#include "executor/module/executor.h"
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

std::string describe(const module::Report& report) {
  const auto region = [](const module::RegionReport& own) {
    return R"({"nodes": )" + std::to_string(own.nodes) + R"(, "steps": )" + describe(own.steps) +
           R"(, "fusions": )" + describe(own.matches) + "}";
  };
  const auto left = [](const module::LeftNode& node) {
    return R"({"op": )" + json::quoted(node.type) + R"(, "reason": )" + json::quoted(node.reason) +
           "}";
  };
  return R"({"regions": [)" + json::joined(report.regions, region) + R"(], "left": [)" +
         json::joined(report.left, left) + R"(], "packed_bytes": )" +
         std::to_string(report.packed_bytes) + R"(, "plans": )" + std::to_string(report.plans) +
         R"(, "planning_nanoseconds": )" + std::to_string(report.planning_nanoseconds) +
         R"(, "replays": )" + std::to_string(report.replays) + R"(, "arena_bytes": )" +
         std::to_string(report.arena_bytes) + "}";
}

}  // namespace
}  // namespace ssmrt

SsmrtStatus ssmrt_model_report(const SsmrtModel* model, void (*receive)(const char* json)) {
  using namespace ssmrt;
  return status_of([&] {
    const generation::Model& own = *required(model, "model").model;
    const auto regions = own.regions();
    const std::string report =
        regions ? describe(regions->report()) : describe(own.executor()->compiled());
    required(receive, "receive")(report.c_str());
  });
}

void ssmrt_model_release_memory(const SsmrtModel* model) {
  if (const auto regions = model->model->regions()) regions->release_memory();
}
