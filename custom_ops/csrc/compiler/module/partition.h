// Divides a module's graph into the regions that the compiler takes, and the nodes that it leaves.
// It looks at ops, types and attributes, and never at sizes.
#pragma once

#include "compiler/source.h"

namespace ssmrt::module {

struct LeftNode {
  std::string name, type;
  std::string reason;  // a clause, such as "its weights are not constant"
  bool is_cause;       // or else it is left only because its neighbours are
};

struct Partition {
  // Positions in the source's nodes. No path leaves a region and comes back to it.
  std::vector<std::vector<size_t>> regions;
  std::vector<LeftNode> left;
};

struct PartitionOptions {
  bool is_main_graph, is_on_host;
  size_t least_nodes;
};

// A region needs a layer and `least_nodes` nodes, unless it is all of the main graph.
Partition partition(const graph::Source& source, const PartitionOptions& options);

}  // namespace ssmrt::module
