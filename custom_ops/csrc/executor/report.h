// What this thread last compiled and ran. onnxruntime has no way for a provider to say so, so the C
// interface does.
#pragma once

#include <string>

#include "executor/executor.h"

namespace ssmrt::graph {

void note_refusal(const std::string& reason);
void note_compiled(const std::shared_ptr<Executor>& executor);
std::weak_ptr<Executor> last_executor();
void note_run(const RunReport& run);

}  // namespace ssmrt::graph
