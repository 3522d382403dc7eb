// The inputs and outputs of a compiled graph, recognised as those of a language model.
#pragma once

#include <string>
#include <vector>

#include "executor/execution_context.h"
#include "files/metadata.h"
#include "include/ssmrt/ssmrt.h"

namespace ssmrt::generation {

// The index inputs of a step. A graph lacks those that it does not use.
enum IndexInput {
  kInputIds,
  kOffsets,
  kSlots,
  kPastLengths,
  kLogitRows,
  kBlockTable,
  kIndexInputs
};

// Makes the rows that the LM head reads a further output, and for a model with a prediction head,
// the same for every token. No export has to be changed for this.
void expose_hidden_states(graph::Source& source, const files::Metadata& metadata);
// Tells the compiler that a prediction head's input of states has a row for each token.
void tie_token_states(graph::Source& source);

class Signature {
 public:
  // Throws Unsupported for any other graph.
  Signature(const graph::Compiled& compiled, const graph::Device& device,
            const files::Metadata& metadata);
  Signature(const Signature&) = delete;

  // Throws InvalidArgument for a name that is not among `outputs`.
  size_t find_output(std::string_view name) const;

  int32_t longest_sequence() const {
    return language.context_limit ? language.context_limit : INT32_MAX - 1;
  }

  struct Ports {
    int input, output;  // the graph's; an output that is not a pool has the input -1
  };

  const files::Metadata metadata;
  const files::LanguageMetadata language;
  SsmrtModelInfo info{};
  std::vector<SsmrtTensorInfo> pools, outputs;
  std::vector<Ports> pool_ports, output_ports;
  std::array<int, kIndexInputs> index_ports;  // -1 where the graph lacks one
  size_t logits = 0;                          // among `outputs`
  int token_states_port = -1;                 // a prediction head's further input
  int64_t token_state_width = 0;
  std::map<int, RingLayout> rings;  // by the input that is each op's `state`
  // The largest state of one layer whose writing is worth deferring; 0 if there is none.
  int64_t deferrable_elements = 0;

 private:
  void add_rings(const graph::Program& program, bool is_on_gpu);
  void add_pools(const graph::Program& program);
  void add_outputs(const graph::Program& program);

  std::vector<std::string> input_names_, output_names_;  // `info` points into these
  std::vector<Shape> output_rows_;
};

int64_t row_elements(const SsmrtTensorInfo& tensor);

}  // namespace ssmrt::generation
