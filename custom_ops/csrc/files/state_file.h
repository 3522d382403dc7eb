// The file that holds a sequence's state. runtime/types/state.py defines the format.
#pragma once

#include <filesystem>
#include <string_view>

#include "core/call.h"
#include "files/metadata.h"
#include "files/whole_files.h"

namespace ssmrt::files {

struct SavedTensor {
  std::string name;
  DType type;
  Shape shape;
  std::string_view bytes;  // not aligned
};

struct SavedState {
  std::string fingerprint;
  Tokens tokens;
  std::vector<SavedTensor> tensors{};
  // The JSON that describes all of the above, and may hold a chat that only Python reads.
  std::string header{};
};

// Reads a whole file, unless its first bytes show it to be something else.
Contents read_state_file(const std::filesystem::path& path);

// The tensors point into `bytes`. `name` is what a FileError or Unsupported calls them.
SavedState parse_state(std::string_view bytes, const std::string& name);

// The parts of the file, which point into `state` and `preamble`. It writes the header if that is
// empty.
std::vector<std::string_view> serialize_state(SavedState& state, std::string& preamble);

}  // namespace ssmrt::files
