// A step's instructions as a dataflow graph, and from that their order and their memory.
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "cuda/persistent/instruction.h"

namespace ssmrt::cuda::persistent {

// Some consecutive elements of a value, which is a vector that instructions write once.
struct Slice {
  int value;
  int64_t offset, width;
};

struct Program {
  std::vector<Instruction> instructions;
  int64_t mailbox_words;
  int ring_at, slot_bytes;
  const int32_t *slot, *past_length;
};

class Schedule {
 public:
  // The reference stays valid. The calls below are about the instruction that was added last, and
  // take its fields, which get their addresses in finish().
  Instruction& add(Kind kind);
  void reads(Words& field, const Slice& slice);
  void writes(Words& field, const Slice& slice);
  Slice new_value(Space space, int64_t width);
  Slice writes_new(Words& field, Space space, int64_t width);

  Space space(const Slice& slice) const { return values_[slice.value].space; }
  // How many times data must pass through the mailbox before the slice can be read.
  int level(const Slice& slice) const;
  // Puts the last instruction, and those that feed it, ahead of others that could run as soon.
  void hurry();

  // Nothing if the vectors leave too little of `shared_memory` for the ring.
  std::optional<Program> finish(int shared_memory);

 private:
  struct Use {
    Words* field;
    Slice slice;
  };
  struct Node {
    Instruction instruction;
    int level = 0;
    bool is_urgent = false;
    std::vector<Use> reads, writes;

    std::pair<int, int> rank() const;
  };
  struct Value {
    Space space;
    int64_t width;
    std::vector<Node*> writers = {};  // of its parts, all on one level
    bool is_read = false;
    int64_t offset = 0;
  };

  void hurry(Node& node, int from_level);
  std::vector<Node*> needed_nodes();
  void defer_divisors(const std::vector<Node*>& nodes);
  bool divide_into_tiles(Node& node, int slot_bytes);
  int64_t allocate_shared(const std::vector<Node*>& order);
  Program encode(const std::vector<Node*>& order);

  std::deque<Node> nodes_;
  std::vector<Value> values_;
};

}  // namespace ssmrt::cuda::persistent
