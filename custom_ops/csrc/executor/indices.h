// A run's index inputs. onnxruntime puts them on the device, but ops check them on the host, and a
// captured graph needs them at a fixed address. So they are copied to the host, checked, and
// uploaded again as one block. The C API's indices start on the host, and skip the first copy.
#pragma once

#include <vector>

#include "compiler/ir.h"
#include "compiler/source.h"
#include "core/packing.h"
#include "executor/device.h"

namespace ssmrt::graph {

// The size to reserve for `bytes`. It is generous, as moving a block invalidates captured graphs.
int64_t room_for(int64_t bytes);

class Indices {
 public:
  Indices(Device& device, const std::vector<SourceTensor>& inputs);

  // Replaces each index input on the device with a copy in host memory.
  void fetch(std::vector<Tensor>& inputs, Queue& queue);
  // Replaces each index input in host memory with its int32 copy in the mirror. It uploads nothing.
  // A table gets a power of two of columns, the new ones holding -1, so that its width seldom
  // changes as sequences grow.
  // A packing's cursors follow them.
  void stage(std::vector<Tensor>& inputs, const Packing* packing, Queue& queue);

  const Mirror& mirror() const { return mirror_; }
  const RingCursor* cursors() const { return cursors_; }  // on the device

 private:
  struct Input {
    size_t port;
    std::string name;
  };

  std::vector<Input> inputs_;
  Block fetched_, staged_, sent_;
  Mirror mirror_;
  const RingCursor* cursors_ = nullptr;
};

}  // namespace ssmrt::graph
