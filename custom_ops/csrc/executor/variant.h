// One fusion of a graph, with what its runs share: the sizes that matter, and the list of checks.
#pragma once

#include <map>
#include <vector>

#include "compiler/fusion.h"
#include "executor/frame.h"

namespace ssmrt::graph {

class Variant {
 public:
  Variant(Program program, RuleCounts matches);
  Variant(const Variant&) = delete;

  // For each input, the rows that the arena is planned for; 0 if it plays no part.
  std::vector<int64_t> bucket(const std::vector<Tensor>& inputs) const;
  // The most rows of any activations.
  int64_t most_rows(const std::vector<Tensor>& inputs) const;
  // Whether every sequence has one token. Kernels then launch alike whatever the indices hold.
  bool decodes(const std::vector<Tensor>& staged_inputs) const;
  // The same holds then, for each number of tokens.
  bool has_one_sequence(const std::vector<Tensor>& inputs) const;
  // Checks all indices before any state changes, as the first step of each kind would.
  void check(const Frame& frame, const std::vector<SourceTensor>& declared) const;

  const Program program;
  const RuleCounts matches;

 private:
  // Steps that check the same indices in the same way, unless their pools differ in rows.
  using Alike = std::vector<const Step*>;

  std::set<int> counters_, offsets_;  // inputs
  std::map<std::vector<int64_t>, Alike> checks_;
};

}  // namespace ssmrt::graph
