// The weights of a compiled graph, in one block on the device.
#pragma once

#include <vector>

#include "graph/device.h"
#include "graph/program.h"

namespace ssmrt::graph {

class Weights {
 public:
  // Packs what the programs read, once. They must number their buffers alike.
  Weights(Device& device, std::initializer_list<const Program*> programs);

  char* address(int buffer) const { return block_.data() + offsets_[buffer]; }
  int64_t bytes() const { return bytes_; }

 private:
  Block block_;
  std::vector<int64_t> offsets_;  // negative for what is not packed
  int64_t bytes_ = 0;
};

}  // namespace ssmrt::graph
