// The regions of one module, compiled for one device. They share their execution contexts, and so
// their queues and arenas.
#pragma once

#include <deque>

#include "compiler/module/partition.h"
#include "executor/context_pool.h"
#include "executor/module/execution_context.h"

namespace ssmrt::module {

// What a region's latest plan is made of.
struct RegionReport {
  int64_t nodes;
  std::map<std::string, int> steps;  // empty before its first run
  graph::RuleCounts matches;
};

struct Report {
  std::vector<RegionReport> regions;
  std::vector<LeftNode> left;
  int64_t packed_bytes, plans, planning_nanoseconds, replays, arena_bytes;
};

class Executor {
 public:
  Executor(const graph::Options& options, graph::Device& device);

  // These two come before any run. The result is the region's number.
  size_t add_region(const graph::Source& source);
  void set_left_nodes(const std::string& graph, std::vector<LeftNode> left) {
    left_[graph] = std::move(left);
  }

  // Any number of threads may run at once.
  void run(size_t region, const Run& run);
  // Frees the arenas and plans that no run is using.
  void release_memory() { contexts_.release_idle(); }
  bool runs_on_host() const { return device_.is_in_host_memory(); }
  Report report() const;

 private:
  graph::Options options_;
  graph::Device& device_;
  std::deque<CompiledRegion> regions_;
  std::map<std::string, std::vector<LeftNode>> left_;  // by graph or subgraph
  int64_t packed_bytes_ = 0;
  Counters counters_;
  graph::ContextPool<ExecutionContext> contexts_;
};

}  // namespace ssmrt::module
