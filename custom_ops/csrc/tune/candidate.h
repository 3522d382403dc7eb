// Several kernels for one op, and the choice among them.
#pragma once

#include <cstddef>
#include <optional>

#include "core/arguments.h"

namespace ssmrt {

// Why a kernel cannot take a problem.
enum class Declined { kType, kShape, kOption, kTooSmall, kTooLarge, kAlignment, kArchitecture };

template <typename Op, typename Context>
struct Candidate {
  const char* name;  // stored in the tuning cache: letters, digits and underscores
  void (*run)(const Op&, const Context&);
  // Whether it would be wrong or could not launch. Allocates nothing. Absent: it never declines.
  std::optional<Declined> (*declines)(const Op&, const Context&) = nullptr;
  // Whether it is expected to beat the candidates after it. Absent: always.
  bool (*suits)(const Op&, const Context&) = nullptr;
};

struct Offer {
  const char* name;
  std::optional<Declined> declined;
  bool suits;
};

class Chooser {
 public:
  // The index of an offer that did not decline.
  virtual size_t choose(const Offer* offers, size_t count) = 0;

 protected:
  ~Chooser() = default;
};

// The op's heuristic alone, for a kernel that runs as part of another.
struct Untuned final : Chooser {
  size_t choose(const Offer* offers, size_t count) override {
    size_t first = 0;
    while (first + 1 < count && !offers[first].suits) ++first;
    return first;
  }
};

// Runs the tuned candidate, or else the first that takes the problem and suits it. The last one is
// the general kernel: it never declines, and the others are checked against it. An op calls this at
// most once.
template <typename Op, typename Context, size_t kCount>
void run_best(const Candidate<Op, Context> (&candidates)[kCount], const Op& op,
              const Context& context) {
  Offer offers[kCount];
  for (size_t i = 0; i < kCount; ++i) {
    const Candidate<Op, Context>& candidate = candidates[i];
    offers[i] = {candidate.name, std::nullopt, false};
    if (candidate.declines) offers[i].declined = candidate.declines(op, context);
    offers[i].suits = !offers[i].declined && (!candidate.suits || candidate.suits(op, context));
  }
  candidates[context.chooser->choose(offers, kCount)].run(op, context);
}

}  // namespace ssmrt
