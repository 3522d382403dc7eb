// Several kernels for one op, and the choice among them.
#pragma once

#include <cstddef>
#include <optional>

#include "core/arguments.h"

namespace ssmrt {

// Why a kernel cannot take a problem.
enum class Declined {
  kType,
  kShape,
  kOption,
  kTooSmall,
  kTooLarge,
  kAlignment,
  kArchitecture,
  kLibrary
};

template <typename Op, typename Context, typename Result = void>
struct Candidate {
  const char* name;  // stored in the tuning cache: letters, digits and underscores
  Result (*run)(const Op&, const Context&);
  // Returns a reason if the kernel would be wrong or could not launch. It must not allocate. If
  // this is null, the kernel takes every problem.
  std::optional<Declined> (*declines)(const Op&, const Context&) = nullptr;
  // The heuristic: whether the kernel is expected to beat the candidates after it. Null means
  // always.
  bool (*suits)(const Op&, const Context&) = nullptr;
};

// Whether one candidate takes a given problem, and whether the heuristic favours it.
struct Offer {
  const char* name;
  std::optional<Declined> declined;
  bool suits;
};

class Chooser {
 public:
  // Returns the index of an offer that did not decline. The last offer never declines, and suits.
  virtual size_t choose(const Offer* offers, size_t count) = 0;

 protected:
  ~Chooser() = default;
};

// Chooses by the heuristic alone, for a kernel that runs as part of another.
struct Untuned final : Chooser {
  size_t choose(const Offer* offers, size_t) override {
    size_t first = 0;
    while (!offers[first].suits) ++first;
    return first;
  }
};

// Runs the tuned candidate, or else the first that takes the problem and suits it. The last one
// that takes it is its general kernel, against which the autotuner checks the others; a list must
// have one for every problem. An op calls this at most once.
template <typename Op, typename Context, typename Result, size_t kCount>
Result run_best(const Candidate<Op, Context, Result> (&candidates)[kCount], const Op& op,
                const Context& context, Chooser& chooser) {
  Offer offers[kCount];
  size_t general = 0;
  for (size_t i = 0; i < kCount; ++i) {
    const auto& candidate = candidates[i];
    offers[i] = {candidate.name, std::nullopt, false};
    if (candidate.declines) offers[i].declined = candidate.declines(op, context);
    if (offers[i].declined) continue;
    offers[i].suits = !candidate.suits || candidate.suits(op, context);
    general = i;
  }
  offers[general].suits = true;
  return candidates[chooser.choose(offers, general + 1)].run(op, context);
}

template <typename Op, typename Context, size_t kCount>
void run_best(const Candidate<Op, Context> (&candidates)[kCount], const Op& op,
              const Context& context) {
  run_best(candidates, op, context, *context.chooser);
}

}  // namespace ssmrt
