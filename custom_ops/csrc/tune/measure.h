// Checking and timing the candidates for one problem, without touching the caller's outputs.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/call.h"
#include "tune/candidate.h"
#include "tune/timer.h"

namespace ssmrt::tune {

// A candidate that took the problem. One that was wrong, or failed, has no time.
struct Timing {
  std::string kernel;
  std::optional<double> microseconds;
};

// Validates a call, and returns what runs it.
using Bind = std::function<std::function<void(Chooser&)>(Call&)>;

// Runs each candidate on the inputs of `call` into scratch outputs, so state stays as it is. Empty
// if the op has a single kernel.
std::vector<Timing> measure_candidates(const Schema& schema, Call& call, const Bind& bind,
                                       Timer& timer);

}  // namespace ssmrt::tune
