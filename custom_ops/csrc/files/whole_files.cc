#include "files/whole_files.h"

#include <cerrno>
#include <fstream>
#include <random>

#include "core/api_errors.h"
#include "core/host.h"

#ifndef _WIN32
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#endif
#ifdef __linux__
#include <sys/xattr.h>
#endif

namespace ssmrt::files {
namespace {

namespace fs = std::filesystem;

std::system_error last_failure() { return {errno ? errno : EIO, std::generic_category()}; }

void write_parts(const fs::path& path, const std::vector<std::string_view>& parts) {
  errno = 0;
  std::ofstream file(path, std::ios::binary);
  for (const std::string_view part : parts) file.write(part.data(), part.size());
  file.close();
  if (!file) throw last_failure();
}

// Some file systems report a full disk only now.
void sync_to_disk([[maybe_unused]] const fs::path& path) {
#ifndef _WIN32
  const int file = open(path.c_str(), O_RDONLY);
  const int error = file < 0 || fsync(file) ? errno : 0;
  if (file >= 0) close(file);
  if (error) throw std::system_error(error, std::generic_category());
#endif
}

// As far as this user may. On Windows, a new file has its folder's access list.
void copy_permissions([[maybe_unused]] const fs::path& from, [[maybe_unused]] const fs::path& to) {
#ifndef _WIN32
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
#endif
}

// A folder that only this user can enter, so that nobody reads a file before it has its
// permissions.
class DraftFolder {
 public:
  explicit DraftFolder(const fs::path& parent)
      : path_(parent / (".ssmrt-" + std::to_string(std::random_device()()))) {
    if (!fs::create_directory(path_)) throw std::system_error(EEXIST, std::generic_category());
    std::error_code has_no_modes;
    fs::permissions(path_, fs::perms::group_all | fs::perms::others_all, fs::perm_options::remove,
                    has_no_modes);
  }
  ~DraftFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  const fs::path& path() const { return path_; }

 private:
  fs::path path_;
};

}  // namespace

Contents read(const fs::path& path, size_t most) try {
  const size_t size = std::min<uintmax_t>(fs::file_size(path), most);
  const Contents contents{allocate_pages(size), size};
  if (!contents.data) throw std::bad_alloc();
  errno = 0;
  if (!std::ifstream(path, std::ios::binary).read(contents.data.get(), size)) throw last_failure();
  return contents;
} catch (const std::system_error& error) {
  throw FileError(path.u8string() + " cannot be read: " + error.code().message());
}

void replace(const fs::path& path, const std::vector<std::string_view>& parts) try {
  // A pipe or a device cannot be replaced.
  if (fs::exists(path) && !fs::is_regular_file(path)) return write_parts(path, parts);
  const fs::path target = fs::weakly_canonical(fs::absolute(path));
  const DraftFolder folder(target.parent_path());
  const fs::path draft = folder.path() / "draft";
  write_parts(draft, parts);
  sync_to_disk(draft);
  copy_permissions(target, draft);
  fs::rename(draft, target);
} catch (const std::system_error& error) {
  throw FileError(path.u8string() + " cannot be written: " + error.code().message());
}

}  // namespace ssmrt::files
