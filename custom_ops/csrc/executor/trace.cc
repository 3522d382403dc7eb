#include "executor/trace.h"

#include <stdexcept>

#include "core/os.h"

namespace ssmrt::graph {

void Trace::append_to(const std::string& path) const {
  std::string line = "[\"model_run\"," + std::to_string(start_) + "," + std::to_string(now()) + "]";
  for (const Event& event : events_) {
    line += ",[\"" + std::string(event.name) + "\"," + std::to_string(event.begin) + "," +
            std::to_string(event.end) + "]";
  }
  if (!os::append_to_file(std::filesystem::u8path(path), "[" + line + "]\n")) {
    throw std::runtime_error("cannot write the trace " + path);
  }
}

}  // namespace ssmrt::graph
