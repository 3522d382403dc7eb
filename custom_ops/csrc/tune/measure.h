// Checks and times the candidates for one problem.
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

// The outputs of a run that is only checked or timed. They have their own memory, so the caller's
// state is untouched.
class ScratchOutputs {
 public:
  struct Output {
    DType type;
    int64_t count;
    bool holds_angles = false;                            // which are compared modulo 2 pi
    std::function<bool(int64_t index)> is_optional = {};  // elements that a kernel need not write
  };

  explicit ScratchOutputs(Timer& timer) : timer_(timer) {}

  // Memory that is filled with NaN.
  void* allocate(Output output);
  std::vector<std::vector<float>> read() const;
  const Output& operator[](size_t index) const { return outputs_[index].first; }

 private:
  Timer& timer_;
  std::vector<std::pair<Output, std::shared_ptr<void>>> outputs_;
};

// Runs a problem on the candidate that the chooser names.
using BoundProblem = std::function<void(Chooser&)>;

// Checks each candidate against the general kernel, and times those that agree. `bind` points the
// problem at new outputs. The result is empty if the op has a single kernel.
std::vector<Timing> measure_candidates(const std::function<BoundProblem(ScratchOutputs&)>& bind,
                                       DType activations, bool is_quantized, Timer& timer);

// The same for a call of an op, which `bind` validates.
std::vector<Timing> measure_candidates(const Schema& schema, Call& call,
                                       const std::function<BoundProblem(Call&)>& bind,
                                       Timer& timer);

}  // namespace ssmrt::tune
