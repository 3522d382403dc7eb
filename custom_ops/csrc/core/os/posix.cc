#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <vector>

#include "core/os.h"

#ifdef __linux__
#include <sys/xattr.h>
#endif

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

void sync_to_disk(const std::filesystem::path& path) {
  const int file = open(path.c_str(), O_RDONLY);
  const int error = file < 0 || fsync(file) ? errno : 0;
  if (file >= 0) close(file);
  if (error) throw std::system_error(error, std::generic_category());
}

void copy_permissions(const std::filesystem::path& from, const std::filesystem::path& to) {
  struct stat old{};
  if (stat(from.c_str(), &old)) return;
  const bool has_group =
      !chown(to.c_str(), old.st_uid, old.st_gid) || !chown(to.c_str(), -1, old.st_gid);
#ifdef __linux__
  constexpr const char* kAccessList = "system.posix_acl_access";
  std::vector<char> list(1 << 16);
  const ssize_t size = getxattr(from.c_str(), kAccessList, list.data(), list.size());
  size > 0 ? setxattr(to.c_str(), kAccessList, list.data(), size, 0)
           : removexattr(to.c_str(), kAccessList);
#endif
  chmod(to.c_str(), old.st_mode & (has_group ? 0777 : 0707));
}

}  // namespace ssmrt::os
