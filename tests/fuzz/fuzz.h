// What the targets share. A case is a function of its seed alone, so a failure can be run again.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <random>
#include <string>

namespace ssmrt::fuzz {

// The standard fixes the engine's bits but not its distributions, so none of those is used.
class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  uint64_t bits() { return engine_(); }
  int64_t below(int64_t limit) { return bits() % limit; }
  bool one_in(int64_t times) { return below(times) == 0; }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }

 private:
  std::mt19937_64 engine_;
};

// Adds to what is printed if this case fails, crashes or hangs.
void note(const std::string& text);
void require(bool holds, const std::string& what);

// Each runs one case, and returns a word for how it ended.
const char* fuzz_op(Random& random);
const char* fuzz_cache(Random& random);

}  // namespace ssmrt::fuzz
