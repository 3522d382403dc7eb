// An execution context: what a run cannot share with another that runs at the same time. That is a
// queue, an arena for activations, the index inputs and a cache of captured graphs.
#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <map>

#include "compiler/options.h"
#include "executor/indices.h"
#include "executor/trace.h"
#include "executor/variant.h"

namespace ssmrt::graph {

// The memory for an output, or null if the caller does not want it. A run ends with the last step
// that writes a wanted output.
using MakeOutput = std::function<void*(size_t port, const Shape& shape)>;

// The part of a compiled graph that all runs share.
struct Compiled {
  Compiled(const Source& source, const Options& options, Device& device);

  Options options;
  std::vector<SourceTensor> inputs;
  std::vector<std::string> outputs;
  Variant common;  // never runs: the others are fused from it, and it has each op as a step
  Variant many, few;
  Weights weights;
  // For reports: how many runs were replays, and the size of the last run's memory plan.
  mutable std::atomic<int64_t> replays{0}, arena_bytes{0};
};

class ExecutionContext {
 public:
  ExecutionContext(const Compiled& compiled, Device& device);

  void run(std::vector<Tensor>& inputs, const MakeOutput& make_output, const cpu::Context& threads);

  // Like `run`, but it does not wait, and the caller begins and ends the queue. The index inputs
  // are in host memory. Once they are checked, `send` must enqueue their copy to the device.
  void enqueue(std::vector<Tensor>& inputs, const MakeOutput& make_output,
               const std::function<void(const Mirror&)>& send, const Packing* packing = nullptr);
  Queue& queue() { return *queue_; }

 private:
  // A run that has been seen, keyed by all its sizes and addresses.
  struct CachedGraph {
    std::vector<int64_t> key;
    std::unique_ptr<CapturedGraph> graph;  // null until it has been seen often enough
    int sightings;
  };
  struct GraphCache {
    size_t capacity;
    int sightings;                  // after which a run is captured
    std::list<CachedGraph> graphs;  // most recently used first
  };

  const Layout& layout_for(const Variant& variant, const std::vector<Tensor>& inputs);
  size_t place_outputs(const Variant& variant, const std::vector<Tensor>& inputs,
                       const MakeOutput& make_output, std::vector<void*>& outputs);
  GraphCache* cache_for(const std::vector<Tensor>& staged_inputs, const Packing* packing);
  bool replay_or_launch(const Frame& frame, GraphCache& cache);
  void launch(const Frame& frame, Trace* trace = nullptr);

  const Compiled& compiled_;
  Device& device_;
  Block arena_;
  std::map<size_t, Block> unwanted_;  // by port: outputs that are computed but not wanted
  Indices indices_;
  std::unique_ptr<Queue> queue_;
  std::map<std::pair<const Variant*, std::vector<int64_t>>, Layout> layouts_;
  // Every batch size of a default server, at two widths of the block table, and its verify steps.
  GraphCache decode_graphs_{192, 2, {}};
  // Kept small, so that a prompt length that recurs by chance seldom pays for a capture.
  GraphCache prefill_graphs_{4, 2, {}};
  // Padded steps that mix prefill and decode. Many of their sizes come only twice.
  GraphCache mixed_graphs_{64, 3, {}};
};

}  // namespace ssmrt::graph
