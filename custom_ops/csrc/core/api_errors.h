// The errors that have their own status in the C API, besides those of core/call.h.
#pragma once

#include <stdexcept>

namespace ssmrt {

// A file that is missing, damaged, not writable, or not the one that is needed.
struct FileError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A length or a size that the model was not made for.
struct OutOfRange : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A context has no slot or page left.
struct ContextFull : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace ssmrt
