// The weights of a compiled graph: packed into one block on the device, or read where they lie.
#pragma once

#include <map>
#include <vector>

#include "compiler/ir.h"
#include "executor/device.h"

namespace ssmrt::graph {

class Weights {
 public:
  using FindConstant = std::function<const void*(const std::string& name)>;

  // Packs what the programs read, once. They must number their buffers alike. With `may_borrow`,
  // the CPU packs only what has to be joined, transposed or upcast, and leaves the rest to
  // `borrow`.
  Weights(Device& device, std::initializer_list<const Program*> programs, bool may_borrow);

  bool borrows() const { return !borrowed_.empty(); }
  void borrow(const FindConstant& find);

  const void* address(int buffer) const { return addresses_[buffer]; }
  int64_t packed_bytes() const { return bytes_; }

 private:
  Block block_;
  std::vector<const void*> addresses_;
  std::map<int, std::string> borrowed_;  // by buffer
  int64_t bytes_ = 0;
};

}  // namespace ssmrt::graph
