// The tuning cache, with damaged lines between whole ones. Most of them get a fitting checksum, so
// that they reach the parser.
#include "tune/cache.h"

#include <unistd.h>

#include <fstream>

#include "fuzz.h"

namespace ssmrt::fuzz {
namespace {

std::string with_checksum(const std::string& record) {
  uint64_t hash = 14695981039346656037u;
  for (unsigned char byte : record) hash = (hash ^ byte) * 1099511628211;
  return std::to_string(hash) + '\t' + record;
}

std::string damaged(Random& random, std::string text) {
  for (int64_t edits = 1 + random.below(3); edits > 0; --edits) {
    std::string piece = random.pick<std::string>(
        {"", "\t", "=", "\r", "-", "wrong", "1e999", "nan", "\tx=1", "0", "999999999999999",
         "18446744073709551615", std::string(1, static_cast<char>(random.bits()))});
    for (int64_t doublings = random.one_in(8) ? 12 : 0; doublings > 0; --doublings) piece += piece;
    text.replace(random.below(text.size() + 1), random.pick({0, 0, 1, 4, 100}), piece);
  }
  return text;
}

void require_usable(const std::vector<tune::Timing>& timings) {
  require(timings.size() < 2000, "a bucket has more kernels than any op");
  for (const auto& [kernel, microseconds] : timings) {
    const double nanoseconds = 1e3 * microseconds.value_or(0);
    require(nanoseconds >= 0 && nanoseconds < 0x1p63,
            "a time does not fit the kernel log's integer");
  }
}

void require_whole(const std::vector<tune::Timing>& timings) {
  require(timings.size() == 2 && timings[0].kernel == "steps" && timings[0].microseconds == 2.0 &&
              timings[1].kernel == "chunks" && !timings[1].microseconds,
          "damage to one line reached another");
}

}  // namespace

const char* fuzz_cache(Random& random) {
  const std::filesystem::path path =
      std::filesystem::temp_directory_path() / ("ssmrt-fuzz-" + std::to_string(getpid()) + ".tsv");
  const std::string fields = "\tsteps=2000\tchunks=wrong";
  const auto bad_line = [&] {
    return random.one_in(4) ? damaged(random, with_checksum("a" + fields))
                            : with_checksum("a" + damaged(random, fields));
  };
  std::string content = bad_line() + '\n' + with_checksum("whole" + fields) + '\n';
  content += bad_line();  // unfinished, as after a crash
  note(content.substr(0, 1000));
  std::ofstream(path, std::ios::binary) << content;

  tune::Cache cache(path);
  require_whole(cache.find("whole"));
  require_usable(cache.find("a"));
  require(cache.store("later", cache.find("whole")).empty(), "the file could not be added to");
  require_whole(tune::Cache(path).find("later"));
  std::filesystem::remove(path);
  return cache.find("a").empty() ? "ignored" : "read";
}

}  // namespace ssmrt::fuzz
