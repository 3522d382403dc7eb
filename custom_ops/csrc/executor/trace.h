// The times of one run's steps.
#pragma once

#include <chrono>
#include <string>
#include <vector>

namespace ssmrt::graph {

class Trace {
 public:
  // In nanoseconds, on a steady clock.
  static int64_t now() { return std::chrono::nanoseconds(Clock::now().time_since_epoch()).count(); }
  void add(const char* name, int64_t begin) { events_.push_back({name, begin, now()}); }

  // One line of JSON: a list of [name, begin, end] for the whole run, "model_run", and each step.
  void append_to(const std::string& path) const;

 private:
  using Clock = std::chrono::steady_clock;
  struct Event {
    const char* name;
    int64_t begin, end;
  };

  int64_t start_ = now();
  std::vector<Event> events_;
};

}  // namespace ssmrt::graph
