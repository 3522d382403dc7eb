// One fusion of a graph, with what its runs share: the arena's layouts and the list of checks.
#pragma once

#include <map>
#include <vector>

#include "graph/frame.h"
#include "graph/fusion.h"

namespace ssmrt::graph {

class Variant {
 public:
  Variant(Program program, RuleCounts matches);
  Variant(const Variant&) = delete;

  // Planned once for each bucket of the counts that the arena depends on.
  const Layout& layout(const std::vector<Tensor>& inputs);
  // The most rows of any activations.
  int64_t most_rows(const std::vector<Tensor>& inputs) const;
  // Whether every sequence has one token. Kernels then launch alike whatever the indices hold.
  bool decodes(const std::vector<Tensor>& staged_inputs) const;
  // Checks all indices before any state changes, as the first step of each kind would.
  void check(const Frame& frame, const std::vector<std::string>& input_names) const;

  const Program program;
  const RuleCounts matches;

 private:
  // Steps that check the same indices in the same way, unless their pools differ in rows.
  using Alike = std::vector<const Step*>;

  std::set<int> counters_, offsets_;  // inputs
  std::map<std::vector<int64_t>, Alike> checks_;
  std::map<std::vector<int64_t>, Layout> layouts_;
};

}  // namespace ssmrt::graph
