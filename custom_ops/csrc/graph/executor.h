// A graph compiled for one device, ready to run.
#pragma once

#include <functional>
#include <list>
#include <mutex>

#include "graph/indices.h"
#include "graph/options.h"
#include "graph/source.h"
#include "graph/variant.h"

namespace ssmrt::graph {

struct RunReport {
  bool few_tokens = false, replayed = false;
  int64_t arena_bytes = 0;  // that its plan needs
};

class Executor {
 public:
  using MakeOutput = std::function<void*(size_t port, const Shape& shape)>;

  // Throws a Refusal or OutOfMemory. Nothing of `source` is needed afterwards.
  Executor(const Source& source, const Options& options, Device& device);

  // The tensors are on the device and of the source's types and fixed sizes. An output may be the
  // pool that it replaces. Bad indices change no state. Calls from several threads take turns.
  RunReport run(std::vector<Tensor> inputs, const MakeOutput& make_output,
                const cpu::Context& threads);

  const Variant& for_many_tokens() const { return many_; }
  const Variant& for_few_tokens() const { return few_; }
  int64_t weight_bytes() const { return weights_.bytes(); }

 private:
  // A decoding step that has run, by all its sizes and addresses.
  struct Seen {
    std::vector<int64_t> key;
    std::unique_ptr<Recording> recording;  // from the second time on
  };

  RunReport enqueue(std::vector<Tensor>& inputs, const MakeOutput& make_output);
  bool replay_or_launch(const Frame& frame);
  void launch(const Frame& frame);

  const Options options_;
  std::vector<std::string> input_names_;
  Variant many_, few_;
  Weights weights_;
  Block arena_;
  Indices indices_;
  std::unique_ptr<Queue> queue_;
  std::list<Seen> seen_;  // the latest first
  std::mutex mutex_;
};

}  // namespace ssmrt::graph
