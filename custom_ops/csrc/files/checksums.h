// The checksums of weights and of saved states. runtime/format/checksums.py has their format.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace ssmrt::files {

// zlib's CRC-32. `before` is that of the bytes which precede these.
uint32_t crc32(std::string_view bytes, uint32_t before = 0);

struct CheckedWeight {
  std::string_view name, bytes;
  std::string_view checksum;  // empty if it has none
};

// Throws a FileError, which speaks of `model`, if a weight does not match its checksum.
void verify(const std::vector<CheckedWeight>& weights, const std::string& model);

}  // namespace ssmrt::files
