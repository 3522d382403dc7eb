// Between a sequence and its state file, whose tensors are not laid out like the pools: recurrent
// state is fp32, and keys and values are (heads, tokens, head_dim).
#pragma once

#include "generation/sequence.h"

namespace ssmrt::generation {

using WriteParts = std::function<void(const std::vector<std::string_view>& parts)>;

// Computes the state before the last token, if the sequence does not have it.
void save_state(Sequence& sequence, const WriteParts& write);

// `sequence` must be empty. `name` is what an error calls the bytes.
void load_state(Sequence& sequence, std::string_view bytes, const std::string& name);

}  // namespace ssmrt::generation
