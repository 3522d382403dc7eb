#include "files/whole_files.h"

#include <cerrno>
#include <fstream>
#include <random>

#include "core/api_errors.h"
#include "core/host.h"
#include "core/os.h"

namespace ssmrt::files {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMostAtOnce = 1 << 30;  // the C runtime of Windows counts bytes in 32 bits

std::system_error last_failure() { return {errno ? errno : EIO, std::generic_category()}; }

void write_parts(const fs::path& path, const std::vector<std::string_view>& parts) {
  errno = 0;
  std::ofstream file(path, std::ios::binary);
  for (const std::string_view part : parts) {
    for (size_t at = 0; at < part.size(); at += kMostAtOnce) {
      file.write(part.data() + at, std::min(part.size() - at, kMostAtOnce));
    }
  }
  file.close();
  if (!file) throw last_failure();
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
  std::ifstream file(path, std::ios::binary);
  for (size_t at = 0; at < size; at += kMostAtOnce) {
    file.read(contents.data.get() + at, std::min(size - at, kMostAtOnce));
  }
  if (!file) throw last_failure();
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
#ifdef _WIN32  // where the folder's mode keeps nobody out
  write_parts(draft, {});
  os::copy_permissions(target, draft);
#endif
  write_parts(draft, parts);
  os::sync_to_disk(draft);
  os::copy_permissions(target, draft);
  fs::rename(draft, target);
} catch (const std::system_error& error) {
  throw FileError(path.u8string() + " cannot be written: " + error.code().message());
}

}  // namespace ssmrt::files
