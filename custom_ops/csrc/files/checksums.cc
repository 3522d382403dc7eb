#include "files/checksums.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <future>

#include "core/api_errors.h"
#include "core/host.h"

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

void verify(const std::vector<CheckedWeight>& weights, const std::string& model) {
  std::atomic<size_t> next{0};
  const auto verify_some = [&] {
    for (size_t at = next++; at < weights.size(); at = next++) {
      const CheckedWeight& weight = weights[at];
      if (weight.checksum.empty()) continue;
      char found[9];
      std::snprintf(found, sizeof found, "%08x", crc32(weight.bytes));
      if (weight.checksum == found) continue;
      throw FileError(model + " is damaged or mixed with another export: the weight " +
                      std::string(weight.name.substr(0, 80)) + " does not match its checksum; " +
                      "copy or export the model again");
    }
  };
  constexpr int kMostThreads = 8;  // enough to reach the memory's bandwidth
  std::vector<std::future<void>> helpers(std::min(usable_cores(), kMostThreads) - 1);
  for (std::future<void>& helper : helpers) helper = std::async(verify_some);
  verify_some();
  for (std::future<void>& helper : helpers) helper.get();
}

}  // namespace ssmrt::files
