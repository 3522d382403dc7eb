// The provider's options. docs/provider.md lists them.
#pragma once

#include <cstdint>
#include <set>
#include <string>

namespace ssmrt::graph {

struct Options {
  std::set<std::string> without;  // fusion rules
  int64_t few_tokens = 4;
  bool replay = true, replay_prompts = true, overlap = true;
  // From this many short sequences in a step on, their states are written once in several tokens.
  // -1 leaves the number to the context, and 0 means never.
  int64_t defer_state = -1;
  bool borrow_weights = true;  // the CPU reads them in onnxruntime's memory, and not in a copy
  std::string trace;           // a file that each run appends the times of its steps to

  // Throws InvalidArgument for a key or value that it does not know.
  void set(const std::string& key, const std::string& value);
};

}  // namespace ssmrt::graph
