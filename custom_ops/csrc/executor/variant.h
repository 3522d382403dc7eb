// The graph fused in one way, such as for few tokens or for many, and what can be worked out from
// it before any run.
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
  // The largest number of rows that any activation has, which is usually the number of tokens.
  int64_t most_rows(const std::vector<Tensor>& inputs) const;
  // Whether every sequence has one token. The kernel launches then do not depend on the
  // indices' values, so the run can be replayed.
  bool decodes(const std::vector<Tensor>& staged_inputs) const;
  // A run of one sequence can be replayed too, for the same number of tokens.
  bool has_one_sequence(const std::vector<Tensor>& inputs) const;
  // Checks all indices before any state changes. Layers that would check alike are checked once.
  void check(const Frame& frame, const std::vector<SourceTensor>& declared) const;

  const Program program;
  const RuleCounts matches;
  std::vector<std::vector<int>> output_writers;  // the steps that write each output, in order

 private:
  // Steps that check the same indices in the same way, unless their pools differ in rows.
  using Alike = std::vector<const Step*>;

  std::set<int> counters_, offsets_;  // the inputs that give a row count, and the offsets inputs
  std::map<std::vector<int64_t>, Alike> checks_;
};

}  // namespace ssmrt::graph
