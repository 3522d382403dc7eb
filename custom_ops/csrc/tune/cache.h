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

// The file is append-only, and each write is one whole line with its checksum. Processes therefore
// need no lock, and damage loses only the lines that it touches. If a key has several lines, the
// last one counts.
class Cache {
 public:
  // In SSMRT_CACHE, or else in the user's cache folder.
  static std::filesystem::path default_path();

  explicit Cache(std::filesystem::path path);

  bool empty() const { return empty_; }
  // Nothing if the key has not been tuned.
  std::vector<Timing> find(const std::string& key) const;
  // Returns an error message if the file could not be written. This process keeps the timings even
  // then.
  std::string store(const std::string& key, const std::vector<Timing>& timings);

 private:
  std::filesystem::path path_;
  mutable std::mutex mutex_;
  std::map<std::string, std::vector<Timing>> timings_;
  std::atomic<bool> empty_{true};
};

}  // namespace ssmrt::tune
