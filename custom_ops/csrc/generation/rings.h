// A context's rings of last inputs (core/ring.h): their memory, and what each slot's holds.
//
// Every layer's ring moves alike, so the host keeps one record for a slot, and gives the kernels a
// cursor for each sequence of a step. Undoing drafts changes only that record.
#pragma once

#include "generation/signature.h"

namespace ssmrt::generation {

class Rings {
 public:
  Rings(const Signature& signature, int64_t slots, graph::Device& device);

  const std::map<int, Ring>& by_port() const { return rings_; }

  // The cursor of a chunk whose tokens go to the usual kernels. It only writes the state, if the
  // ring holds entries. Throws InvalidArgument if `past_length` is not one that the slot can have.
  RingCursor resume(const SsmrtChunk& chunk) const;
  // Gives it the chunk's tokens as well. If it `defers`, the state is written once the ring is
  // full.
  static void take_tokens(RingCursor& cursor, const SsmrtChunk& chunk, int32_t token, bool defers);
  // Records a step, after which the slot has `length` tokens.
  void advance(const RingCursor& cursor, int32_t length, int32_t drafts);

  // Keeps the first `length` tokens of a slot that has drafts.
  void truncate(int32_t slot, int32_t length);
  // The cursor that makes a slot's state whole. It is idle if the state is so already.
  RingCursor flush(int32_t slot) const;
  // For a slot whose state is whole.
  void clear(int32_t slot) { advance(RingCursor{slot}, 0, 0); }

 private:
  struct Record {
    int32_t length;
    int8_t first, entries, drafts;
  };

  Record record_of(int32_t slot) const;
  Record truncated(int32_t slot, int32_t length) const;

  std::map<int, Ring> rings_;
  std::shared_ptr<char> memory_;
  std::vector<Record> records_;  // by slot; none for a model without rings
};

}  // namespace ssmrt::generation
