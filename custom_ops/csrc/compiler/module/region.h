// A region of a module, compiled for one device. What holds for all shapes is done once, when it is
// made: constants are folded, layers are rewritten, and weights are packed and uploaded. A plan
// then specialises it for one set of input shapes.
#pragma once

#include "compiler/memory_plan.h"
#include "compiler/module/layer.h"
#include "compiler/module/operators.h"
#include "compiler/options.h"

namespace ssmrt::module {

struct Plan {
  Program program;
  std::vector<Ints> output_shapes;
  // By buffer, in bytes: where a temporary is in the arena, or a known value in `known`.
  std::vector<int64_t> offsets;
  int64_t arena_bytes = 0;
  std::vector<char> known;  // the values that the host computed and that steps read
  graph::RuleCounts matches;
};

class Region {
 public:
  // Nothing of `source` is needed afterwards. Its nodes must be ones that `partition` takes.
  Region(const graph::Source& source, const graph::Options& options, const Target& target);

  // Whether a plan depends on an input's values, and not only on its shape.
  bool needs_values(size_t port) const { return needs_values_[graph_.inputs[port]]; }
  // The inputs whose values it needs must be in host memory. The data of the others is not read.
  // Throws InvalidArgument if the region cannot run on these inputs. Threads may call it at once.
  Plan plan(const std::vector<Tensor>& inputs) const;

  int64_t node_count() const { return node_count_; }
  const graph::RuleCounts& matches() const { return matches_; }

 private:
  void mark_host_nodes();
  void upload_constants(const Target& target);
  std::vector<View> bind_inputs(const std::vector<Tensor>& inputs, Builder& build) const;

  graph::Options options_;
  Graph graph_;
  int64_t node_count_;
  graph::RuleCounts matches_;       // of the rewrites
  std::vector<bool> needs_values_;  // by value
};

}  // namespace ssmrt::module
