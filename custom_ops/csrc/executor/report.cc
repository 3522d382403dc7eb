#include "executor/report.h"

#include <utility>

#include "capi/ssmrt.h"

namespace ssmrt::graph {
namespace {

struct Notes {
  std::string refusal, compiled = "null";
  std::weak_ptr<Executor> executor;
  RunReport run;
  std::string answer;  // kept for the caller of the C interface
};
thread_local Notes notes;

std::string json_of(const std::map<std::string, int>& counts) {
  std::string members;
  for (const auto& [name, count] : counts) {
    members += (members.empty() ? "\"" : ", \"") + name + "\": " + std::to_string(count);
  }
  return "{" + members + "}";
}

std::string json_of(const Variant& variant) {
  std::map<std::string, int> steps;
  for (const Step& step : variant.program.steps) ++steps[name_of(step)];
  return R"({"steps": )" + json_of(steps) + R"(, "fusions": )" + json_of(variant.matches) + "}";
}

const char* json_of(bool flag) { return flag ? "true" : "false"; }

const char* answer(std::string text) { return (notes.answer = std::move(text)).c_str(); }

}  // namespace

void note_refusal(const std::string& reason) { notes.refusal = reason; }

std::weak_ptr<Executor> last_executor() { return notes.executor; }

void note_compiled(const std::shared_ptr<Executor>& executor) {
  const Compiled& compiled = executor->compiled();
  notes.executor = executor;
  notes.refusal.clear();
  notes.compiled = R"({"packed_bytes": )" + std::to_string(compiled.weights.packed_bytes()) +
                   R"(, "many_tokens": )" + json_of(compiled.many) + R"(, "few_tokens": )" +
                   json_of(compiled.few) + "}";
}

void note_run(const RunReport& run) { notes.run = run; }

}  // namespace ssmrt::graph

const char* ssmrt_take_refusal(void) {
  using namespace ssmrt::graph;
  return answer(std::exchange(notes.refusal, ""));
}

const char* ssmrt_last_compiled(void) { return ssmrt::graph::notes.compiled.c_str(); }

const char* ssmrt_last_run(void) {
  using namespace ssmrt::graph;
  return answer(std::string(R"({"few_tokens": )") + json_of(notes.run.few_tokens) +
                R"(, "replayed": )" + json_of(notes.run.replayed) + R"(, "arena_bytes": )" +
                std::to_string(notes.run.arena_bytes) + "}");
}
