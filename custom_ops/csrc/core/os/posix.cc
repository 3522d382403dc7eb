#include <cstdlib>
#include <fstream>

#include "core/os.h"

namespace ssmrt::os {

std::string environment_variable(const char* name) {
  const char* const value = std::getenv(name);
  return value ? value : "";
}

std::filesystem::path user_cache_folder() {
#ifdef __APPLE__
  constexpr const char* kInHome = "Library/Caches";
#else
  constexpr const char* kInHome = ".cache";
#endif
  const std::filesystem::path chosen = environment_variable("XDG_CACHE_HOME");
  const std::filesystem::path home = environment_variable("HOME");
  return !chosen.empty() || home.empty() ? chosen : home / kInHome;
}

bool append_to_file(const std::filesystem::path& path, std::string_view text) {
  std::ofstream file(path, std::ios::binary | std::ios::app);
  file << text;
  file.close();
  return !file.fail();
}

}  // namespace ssmrt::os
