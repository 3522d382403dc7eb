// What the library asks of the operating system. os/ has a file for each kind. All text is UTF-8.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace ssmrt::os {

// Empty if it is not set.
std::string environment_variable(const char* name);

// The folder that Python's platformdirs names for the user's caches. Empty if there is none.
std::filesystem::path user_cache_folder();

// Creates the file if need be. What several processes append at once is not mixed or lost.
[[nodiscard]] bool append_to_file(const std::filesystem::path& path, std::string_view text);

// Some file systems report a full disk only now. Throws std::system_error.
void sync_to_disk(const std::filesystem::path& path);

// Lets the same users read `to` as may read `from`, if that exists, and as far as this user may.
void copy_permissions(const std::filesystem::path& from, const std::filesystem::path& to);

}  // namespace ssmrt::os
