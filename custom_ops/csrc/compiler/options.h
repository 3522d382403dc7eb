// The provider's options. docs/provider.md lists them.
#pragma once

#include <cstdint>
#include <set>
#include <string>

namespace ssmrt::graph {

enum class FrontEnd { kAny, kLanguage, kModule };

struct Options {
  FrontEnd front_end = FrontEnd::kAny;
  bool whole = false;                 // a module is left altogether unless it is one region
  size_t least_nodes = 1;             // of a region that is not the whole graph
  int64_t max_run_bytes = INT64_MAX;  // of a module's activations on the host
  std::set<std::string> without;      // fusion rules
  int64_t few_tokens = 4;
  bool is_few_tokens_given = false;  // otherwise a language model may raise it
  bool replay = true, replay_prompts = true, overlap = true, persistent = true;
  // From this many short sequences in a step on, their states are written once in several tokens.
  // -1 leaves the number to the context, and 0 means never.
  int64_t defer_state = -1;
  bool borrow_weights = true;  // the CPU reads them in onnxruntime's memory, and not in a copy
  std::string trace;           // a file that each run appends the times of its steps to

  // Throws InvalidArgument for a key or value that it does not know.
  void set(const std::string& key, const std::string& value);
};

}  // namespace ssmrt::graph
