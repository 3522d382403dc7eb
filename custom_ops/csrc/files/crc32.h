#pragma once

#include <cstdint>
#include <string_view>

namespace ssmrt::files {

// zlib's CRC-32. `before` is that of the bytes which precede these.
uint32_t crc32(std::string_view bytes, uint32_t before = 0);

}  // namespace ssmrt::files
