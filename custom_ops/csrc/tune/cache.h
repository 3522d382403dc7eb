// The timings that have been taken, kept on disk for each version of the library.
#pragma once

#include <atomic>
#include <filesystem>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "tune/measure.h"

namespace ssmrt::tune {

// The file is only ever appended to, one whole line with its checksum in each write. So processes
// need no lock, and damage costs only the lines that it touches. The last line of a key counts.
class Cache {
 public:
  // In SSMRT_CACHE, or else in the user's cache folder.
  static std::filesystem::path default_path();

  explicit Cache(std::filesystem::path path);

  bool empty() const { return empty_; }
  // Nothing if the key has not been tuned.
  std::vector<Timing> find(const std::string& key) const;
  // Returns why the timings could not be written, if so; this process keeps them regardless.
  std::string store(const std::string& key, const std::vector<Timing>& timings);

 private:
  std::filesystem::path path_;
  mutable std::mutex mutex_;
  std::map<std::string, std::vector<Timing>> timings_;
  std::atomic<bool> empty_{true};
};

}  // namespace ssmrt::tune
