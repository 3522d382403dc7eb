// A run's index inputs. onnxruntime puts them on the device, but ops check them on the host, and a
// recording needs them at an address that stays. So they come back, and leave again as one block.
#pragma once

#include <vector>

#include "graph/device.h"
#include "graph/program.h"
#include "graph/source.h"

namespace ssmrt::graph {

class Indices {
 public:
  Indices(Device& device, const std::vector<SourceTensor>& inputs);

  // Replaces each index input with an int32 copy in host memory, and enqueues its way back.
  // A table gets a power of two of columns, the new ones holding -1, so that its width seldom
  // changes as sequences grow.
  void stage(std::vector<Tensor>& inputs, Queue& queue);

  const Mirror& mirror() const { return mirror_; }

 private:
  struct Input {
    size_t port;
    std::string name;
  };

  std::vector<Input> inputs_;
  Block fetched_, staged_, sent_;
  Mirror mirror_;
};

}  // namespace ssmrt::graph
