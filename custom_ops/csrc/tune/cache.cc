// A line is: checksum, key, and "kernel=nanoseconds" or "kernel=wrong" for each candidate, with
// tabs between. The format's version and the library's are in the file's name.
#include "tune/cache.h"

#include <charconv>
#include <cmath>
#include <fstream>
#include <string_view>

#include "core/os.h"

namespace ssmrt::tune {
namespace {

constexpr const char* kFileName = "tuning-1-ssmrt-" SSMRT_VERSION ".tsv";
constexpr uintmax_t kLargestFile = 16 << 20;  // some 50,000 buckets; anything larger is not ours
constexpr size_t kLongestLine = 4096;
constexpr uint64_t kMostNanoseconds = 1'000'000'000'000'000;  // exact in a double
constexpr std::string_view kWrong = "wrong";

std::string checksum(std::string_view text) {  // FNV-1a
  uint64_t hash = 0xcbf29ce484222325;
  for (unsigned char byte : text) hash = (hash ^ byte) * 0x100000001b3;
  return std::to_string(hash);
}

// Removes the text up to `separator` from `rest`, and returns it.
std::string_view take(std::string_view& rest, char separator) {
  const std::string_view field = rest.substr(0, rest.find(separator));
  rest.remove_prefix(std::min(field.size() + 1, rest.size()));
  return field;
}

std::vector<Timing> parse_timings(std::string_view fields) {
  std::vector<Timing> timings;
  while (!fields.empty()) {
    std::string_view value = take(fields, '\t');
    Timing& timing = timings.emplace_back(Timing{std::string(take(value, '=')), std::nullopt});
    if (value == kWrong) continue;
    uint64_t nanoseconds = 0;
    const char* const last = value.data() + value.size();
    const auto [end, error] = std::from_chars(value.data(), last, nanoseconds);
    if (error != std::errc() || end != last || nanoseconds > kMostNanoseconds) return {};
    timing.microseconds = 1e-3 * static_cast<double>(nanoseconds);
  }
  return timings;
}

}  // namespace

std::filesystem::path Cache::default_path() {
  const std::string chosen = os::environment_variable("SSMRT_CACHE");
  if (!chosen.empty()) return std::filesystem::u8path(chosen) / kFileName;
  const std::filesystem::path caches = os::user_cache_folder();
  return caches.empty() ? caches : caches / "ssmrt" / kFileName;
}

Cache::Cache(std::filesystem::path path) : path_(std::move(path)) {
  std::error_code unreadable;
  if (std::filesystem::file_size(path_, unreadable) > kLargestFile || unreadable) return;
  std::ifstream file(path_, std::ios::binary);
  for (std::string line; std::getline(file, line);) {
    if (line.size() > kLongestLine) continue;
    if (!line.empty() && line.back() == '\r') line.pop_back();
    std::string_view rest = line;
    if (const std::string_view stated = take(rest, '\t'); stated != checksum(rest)) continue;
    const std::string key(take(rest, '\t'));
    timings_[key] = parse_timings(rest);
  }
  empty_ = timings_.empty();
}

std::vector<Timing> Cache::find(const std::string& key) const {
  const std::lock_guard<std::mutex> lock(mutex_);
  const auto found = timings_.find(key);
  return found == timings_.end() ? std::vector<Timing>() : found->second;
}

std::string Cache::store(const std::string& key, const std::vector<Timing>& timings) {
  const std::lock_guard<std::mutex> lock(mutex_);
  timings_[key] = timings;
  empty_ = false;
  if (path_.empty()) return "there is no home folder; set SSMRT_CACHE";

  std::string record = key;
  for (const auto& [kernel, microseconds] : timings) {
    record += '\t' + kernel + '=';
    record +=
        microseconds ? std::to_string(std::llround(1e3 * *microseconds)) : std::string(kWrong);
  }
  std::error_code ignored;  // the write fails too, and reports it
  std::filesystem::create_directories(path_.parent_path(), ignored);
  const uintmax_t size = std::filesystem::file_size(path_, ignored);
  if (!ignored && size > kLargestFile) std::filesystem::resize_file(path_, 0, ignored);
  // The first newline ends any line that a crash left unfinished.
  if (os::append_to_file(path_, '\n' + checksum(record) + '\t' + record + '\n')) return "";
  return "cannot write " + path_.u8string() + "; set SSMRT_CACHE to a writable folder";
}

}  // namespace ssmrt::tune
