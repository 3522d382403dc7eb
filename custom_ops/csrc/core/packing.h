// How a context lays out a step that uses the rings, or that is padded for a captured graph.
//
// The long sequences come first, then the short ones, and then empty ones as padding. An op with
// slots gives the long ones to its usual kernels, and the short ones to its replay kernel.
#pragma once

#include <map>
#include <vector>

#include "core/ring.h"

namespace ssmrt {

struct Packing {
  int64_t prefills = 0;      // the long sequences
  int64_t sequences = 0;     // those and the short ones
  int64_t max_length = 0;    // no sequence is longer
  int64_t short_length = 0;  // and no short one longer than this
  bool is_padded = false;
  bool flushes_prefills = false;    // a long sequence has entries in its ring
  std::vector<RingCursor> cursors;  // for every sequence
  // Each op's memory, by the graph's input that is its `state`. A step's part is left empty.
  const std::map<int, Ring>* rings = nullptr;
};

}  // namespace ssmrt
