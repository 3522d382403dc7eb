// The times of one run's steps.
#pragma once

#include <chrono>
#include <string>
#include <vector>

namespace ssmrt::graph {

class Trace {
 public:
  // In nanoseconds since the trace was made.
  int64_t now() const { return std::chrono::nanoseconds(Clock::now() - start_).count(); }
  void add(const char* name, int64_t begin) { events_.push_back({name, begin, now()}); }

  // One line of JSON: a list of [name, begin, end].
  void append_to(const std::string& path) const;

 private:
  using Clock = std::chrono::steady_clock;
  struct Event {
    const char* name;
    int64_t begin, end;
  };

  Clock::time_point start_ = Clock::now();
  std::vector<Event> events_;
};

}  // namespace ssmrt::graph
