// Reading a file into memory, and replacing one whole or not at all. Both throw FileError.
#pragma once

#include <filesystem>
#include <memory>
#include <string_view>
#include <vector>

namespace ssmrt::files {

struct Contents {
  std::shared_ptr<char> data;  // aligned to a page
  size_t size = 0;

  std::string_view view() const { return {data.get(), size}; }
};

// The first `most` bytes, if the file has more.
Contents read(const std::filesystem::path& path, size_t most = SIZE_MAX);

// The new file gives nobody access that the old one did not.
void replace(const std::filesystem::path& path, const std::vector<std::string_view>& parts);

}  // namespace ssmrt::files
