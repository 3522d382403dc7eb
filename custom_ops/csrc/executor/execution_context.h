// What one run at a time needs for itself: a queue, an arena, indices and recordings.
#pragma once

#include <functional>
#include <list>
#include <map>

#include "compiler/options.h"
#include "executor/indices.h"
#include "executor/trace.h"
#include "executor/variant.h"

namespace ssmrt::graph {

struct RunReport {
  bool few_tokens = false, replayed = false;
  int64_t arena_bytes = 0;  // that its plan needs
};

using MakeOutput = std::function<void*(size_t port, const Shape& shape)>;

// The part of a compiled graph that no run changes.
struct Compiled {
  Compiled(const Source& source, const Options& options, Device& device);

  Options options;
  std::vector<SourceTensor> inputs;
  Variant common;  // never runs: the others are fused from it, and it has each op as a step
  Variant many, few;
  Weights weights;
};

class ExecutionContext {
 public:
  ExecutionContext(const Compiled& compiled, Device& device);

  // With a `trace`, every step is launched and waited for.
  RunReport run(std::vector<Tensor>& inputs, const MakeOutput& make_output,
                const cpu::Context& threads, Trace* trace);

  // The middle of a run, for a caller that begins and ends the queue itself. The indices are in
  // host memory. Once they are checked, `send` must enqueue their way to the device.
  RunReport enqueue(std::vector<Tensor>& inputs, const MakeOutput& make_output,
                    const std::function<void(const Mirror&)>& send, Trace* trace = nullptr);
  Queue& queue() { return *queue_; }

 private:
  // A step that has run, by all its sizes and addresses.
  struct CachedGraph {
    std::vector<int64_t> key;
    std::unique_ptr<CapturedGraph> graph;  // from the second time on
  };

  const Layout& layout_for(const Variant& variant, const std::vector<Tensor>& inputs);
  bool replay_or_launch(const Frame& frame, std::list<CachedGraph>& known, size_t most);
  void launch(const Frame& frame, Trace* trace = nullptr);

  const Compiled& compiled_;
  Block arena_;
  Indices indices_;
  std::unique_ptr<Queue> queue_;
  std::map<std::pair<const Variant*, std::vector<int64_t>>, Layout> layouts_;
  std::list<CachedGraph> decodes_, prompts_;  // the latest first
};

}  // namespace ssmrt::graph
