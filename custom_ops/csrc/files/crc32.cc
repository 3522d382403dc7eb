#include "files/crc32.h"

#include <array>

namespace ssmrt::files {
namespace {

// Sixteen bytes are looked up at once, each in its own table. Table n is for a byte that n follow.
constexpr size_t kSlices = 16;
constexpr auto kTables = [] {
  std::array<std::array<uint32_t, 256>, kSlices> tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t crc = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320 : 0);
      table[byte] = crc;
    }
  }
  return tables;
}();

}  // namespace

uint32_t crc32(std::string_view bytes, uint32_t before) {
  const auto* next = reinterpret_cast<const uint8_t*>(bytes.data());
  const uint8_t* const end = next + bytes.size();
  uint32_t crc = ~before;
  for (; end - next >= static_cast<std::ptrdiff_t>(kSlices); next += kSlices) {
    uint32_t folded = 0;
#pragma GCC unroll 16
    for (size_t i = kSlices; i-- > 0;) {
      folded ^= kTables[kSlices - 1 - i][next[i] ^ (i < 4 ? crc >> 8 * i & 255 : 0)];
    }
    crc = folded;
  }
  for (; next != end; ++next) crc = crc >> 8 ^ kTables[0][(crc ^ *next) & 255];
  return ~crc;
}

}  // namespace ssmrt::files
