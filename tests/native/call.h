// Calls through the C interface on arrays of exactly their size, so a sanitizer sees any overrun.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <vector>

#include "capi/internal.h"

namespace ssmrt::testing {

enum Type { kAbsent = 0, kFp32 = 1, kBytes = 2, kInt32 = 6, kBool = 9, kFp16 = 10, kBf16 = 16 };
using Sizes = std::vector<int64_t>;
using Values = std::vector<double>;

struct Array {
  Array() = default;
  Array(Type type, Sizes shape);

  explicit operator bool() const { return type != kAbsent; }
  int64_t size() const;
  double operator[](int64_t index) const;
  double value_or(int64_t index, double absent) const { return *this ? (*this)[index] : absent; }
  void set(int64_t index, double value);  // rounds toward zero in the 16-bit types
  Values values() const;

  Type type = kAbsent;
  Sizes shape;
  std::vector<uint8_t> bytes;
};

// Draws are seeded, and the same with every standard library.
double uniform(double low, double high);
int64_t pick(std::initializer_list<int64_t> choices);
bool coin();
Type any_type();
Array drawn(Type type, Sizes shape, double low = -1, double high = 1);
Array maybe(Array array);
Array indices(const Sizes& values);

// Packed sequences in a pool that may have spare slots.
struct Batch {
  static Batch draw();
  // A pool of states. The slots of fresh sequences hold NaN.
  Array pool(Sizes row) const;
  // What `pool` amounts to: zeros for fresh sequences.
  Values start(const Array& pool) const;

  int64_t count, tokens, pool_size;
  Sizes offsets, slots, past_lengths;
};

struct Setting {
  template <class Integer>
  Setting(const char* name, Integer value) : name(name), integers{static_cast<int64_t>(value)} {}
  Setting(const char* name, Sizes values) : name(name), integers(values) {}
  Setting(const char* name, const char* value) : name(name), text(value) {}
  Setting(const char* name, float value) : name(name), real(value) {}

  const char* name;
  const char* text = nullptr;
  Sizes integers;
  float real = 0;
};

struct Expected {
  Type type;
  Sizes shape;
  Values values;
  std::optional<size_t> updates = std::nullopt;  // the input whose memory it may share
  bool angles = false;
};

struct Call {
  // `sharing[i]`, if set, is the input that output i replaces in place.
  SsmrtStatus run(std::vector<Array>& outputs, int threads,
                  const std::vector<std::optional<size_t>>& sharing = {}) const;
  // Holds each of `kernels` to `expected`: on one thread, and on three with states in place.
  void check(const std::vector<Expected>& expected, std::vector<const char*> kernels = {nullptr},
             double least_tolerance = 0) const;

  const char* op_type;
  std::vector<Array> inputs;
  std::vector<Setting> settings;
};

void require(bool holds, const std::string& what);
int failures();

double silu(double x);
double softplus(double x);
double activated(const std::string& name, double x);
const char* any_activation();
// Turns elements `first` and `second`.
void turn(double& first, double& second, double angle, double scale = 1);

}  // namespace ssmrt::testing
