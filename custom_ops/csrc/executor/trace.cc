#include "executor/trace.h"

#include <cstdio>
#include <stdexcept>

namespace ssmrt::graph {

void Trace::append_to(const std::string& path) const {
  std::string line = "[\"model_run\"," + std::to_string(start_) + "," + std::to_string(now()) + "]";
  for (const Event& event : events_) {
    line += ",[\"" + std::string(event.name) + "\"," + std::to_string(event.begin) + "," +
            std::to_string(event.end) + "]";
  }
  line = "[" + line + "]\n";
  std::FILE* const file = std::fopen(path.c_str(), "a");
  const bool written = file && std::fputs(line.c_str(), file) >= 0;
  if (!file || std::fclose(file) != 0 || !written) {
    throw std::runtime_error("cannot write the trace " + path);
  }
}

}  // namespace ssmrt::graph
