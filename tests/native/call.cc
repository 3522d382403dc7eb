#include "call.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>

namespace ssmrt::testing {
namespace {

int failure_count = 0;

int64_t bytes_of(Type type) {
  return type == kFp32 || type == kInt32 ? 4 : type == kFp16 || type == kBf16 ? 2 : 1;
}

template <class To, class From>
To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

double from_fp16(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const double size =
      exponent == 31 ? (fraction ? NAN : INFINITY)
                     : std::ldexp(fraction + (exponent ? 1024 : 0), std::max(exponent, 1) - 25);
  return bits >> 15 ? -size : size;
}

uint16_t to_fp16(double value) {
  if (std::isnan(value)) return 0x7E00;
  const double size = std::min(std::abs(value), 65536.0);
  const int exponent = size < 0x1p-14 ? -14 : std::ilogb(size);
  return (value < 0) << 15 |
         (((exponent + 14) << 10) + static_cast<int>(std::ldexp(size, 10 - exponent)));
}

SsmrtOperand described(Array& array) {
  static uint8_t nothing;  // an empty tensor still has an address
  return {array.bytes.empty() ? &nothing : array.bytes.data(), array.type,
          static_cast<int32_t>(array.shape.size()), array.shape.data(), 0};
}

std::string summary(const Call& call) {
  std::string text = std::string(call.op_type) + " of type " + std::to_string(call.inputs[0].type);
  for (const Array& input : call.inputs) {
    text += " (";
    for (int64_t size : input.shape) text += std::to_string(size) + ",";
    text += ")";
  }
  return text;
}

// The greatest error, as a share of the greatest value or of 1.
double error(const Array& actual, const Expected& expected) {
  double worst = 0, greatest = 1;
  for (size_t i = 0; i < expected.values.size(); ++i) {
    double gap = actual[i] - expected.values[i];
    if (expected.angles) gap = std::remainder(gap, 2 * M_PI);
    if (std::isnan(gap)) return INFINITY;
    worst = std::max(worst, std::abs(gap));
    greatest = std::max(greatest, std::abs(expected.values[i]));
  }
  return worst / greatest;
}

}  // namespace

Array::Array(Type type, Sizes shape)
    : type(type), shape(shape), bytes(size() * bytes_of(type), 0xFF) {}

int64_t Array::size() const {
  int64_t product = 1;
  for (int64_t n : shape) product *= n;
  return product;
}

double Array::operator[](int64_t index) const {
  uint32_t bits = 0;
  std::memcpy(&bits, bytes.data() + index * bytes_of(type), bytes_of(type));
  if (type == kFp16) return from_fp16(bits);
  if (type == kFp32 || type == kBf16) return bit_cast<float>(type == kBf16 ? bits << 16 : bits);
  return static_cast<int32_t>(bits);
}

void Array::set(int64_t index, double value) {
  const auto wide = bit_cast<uint32_t>(static_cast<float>(value));
  const uint32_t bits = type == kFp32   ? wide
                        : type == kBf16 ? wide >> 16
                        : type == kFp16 ? to_fp16(value)
                                        : static_cast<int32_t>(value);
  std::memcpy(bytes.data() + index * bytes_of(type), &bits, bytes_of(type));
}

Values Array::values() const {
  Values all(size());
  for (size_t i = 0; i < all.size(); ++i) all[i] = (*this)[i];
  return all;
}

double uniform(double low, double high) {
  static uint64_t state = 1;
  state = state * 6364136223846793005 + 1442695040888963407;
  return low + (high - low) * (state >> 11) * 0x1p-53;
}

int64_t pick(std::initializer_list<int64_t> choices) {
  return choices.begin()[static_cast<size_t>(uniform(0, choices.size()))];
}

bool coin() { return pick({0, 1}); }
Type any_type() { return static_cast<Type>(pick({kFp32, kFp32, kFp16, kBf16})); }
Array maybe(Array array) { return coin() ? array : Array(); }

Array drawn(Type type, Sizes shape, double low, double high) {
  Array array(type, shape);
  for (int64_t i = 0, size = array.size(); i < size; ++i) array.set(i, uniform(low, high));
  return array;
}

Array indices(const Sizes& values) {
  Array array(kInt32, {static_cast<int64_t>(values.size())});
  for (size_t i = 0; i < values.size(); ++i) array.set(i, values[i]);
  return array;
}

Batch Batch::draw() {
  Batch batch{pick({1, 3}), 0, 0, {0}, {}, {}};
  batch.pool_size = batch.count + pick({0, 1});
  for (int64_t b = 0; b < batch.count; ++b) {
    batch.offsets.push_back(batch.tokens += pick({0, 1, 1, 3, 7, 33, 66}));
    batch.slots.push_back(batch.pool_size - 1 - b);
    batch.past_lengths.push_back(pick({0, 5, 300}));
  }
  return batch;
}

Array Batch::pool(Sizes row) const {
  row.insert(row.begin(), pool_size);
  Array array = drawn(kFp32, row);
  const int64_t size = array.size() / pool_size;
  for (int64_t b = 0; b < count; ++b) {
    for (int64_t i = 0; past_lengths[b] == 0 && i < size; ++i) array.set(slots[b] * size + i, NAN);
  }
  return array;
}

Values Batch::start(const Array& pool) const {
  Values values = pool.values();
  for (double& value : values) value = std::isnan(value) ? 0 : value;
  return values;
}

SsmrtStatus Call::run(std::vector<Array>& outputs, int threads,
                      const std::vector<std::optional<size_t>>& sharing) const {
  std::vector<Array> copies = inputs;
  std::vector<SsmrtOperand> in, out;
  for (Array& input : copies) in.push_back(input ? described(input) : SsmrtOperand{});
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (i < sharing.size() && sharing[i])
      in[*sharing[i]] = described(outputs[i] = inputs[*sharing[i]]);
    out.push_back(described(outputs[i]));
  }
  std::vector<SsmrtAttribute> attributes;
  for (const Setting& s : settings) {
    attributes.push_back(
        {s.name, s.text, s.integers.data(), static_cast<int64_t>(s.integers.size()), s.real});
  }
  const SsmrtCall call{op_type,
                       in.data(),
                       out.data(),
                       attributes.data(),
                       static_cast<int32_t>(in.size()),
                       static_cast<int32_t>(out.size()),
                       static_cast<int32_t>(attributes.size()),
                       threads,
                       -1,
                       nullptr,
                       nullptr,
                       nullptr};
  return ssmrt_run(&call);
}

void Call::check(const std::vector<Expected>& expected, std::vector<const char*> kernels,
                 double least_tolerance) const {
  for (const char* kernel : kernels) {
    ssmrt_prefer_kernel(kernel);
    for (int threads : {1, 3}) {
      std::vector<Array> outputs;
      std::vector<std::optional<size_t>> sharing;
      for (const Expected& output : expected) {
        outputs.emplace_back(output.type, output.shape);
        if (threads > 1) sharing.push_back(output.updates);
      }
      const std::string what =
          summary(*this) + " " + (kernel ? kernel : "") + " on " + std::to_string(threads) + ": ";
      const SsmrtStatus status = run(outputs, threads, sharing);
      require(status == SSMRT_OK, what + ssmrt_last_error());
      for (size_t i = 0; status == SSMRT_OK && i < outputs.size(); ++i) {
        const Type type = expected[i].type;
        const double off = error(outputs[i], expected[i]);
        require(off <= std::max(least_tolerance, type == kFp32   ? 2e-5
                                                 : type == kFp16 ? 2e-3
                                                                 : 1e-2),
                what + "output " + std::to_string(i) + " is off by " + std::to_string(off));
      }
    }
  }
  ssmrt_prefer_kernel(nullptr);
}

void require(bool holds, const std::string& what) {
  if (holds) return;
  ++failure_count;
  std::printf("FAILED %s\n", what.c_str());
}

int failures() { return failure_count; }

double silu(double x) { return x / (1 + std::exp(-x)); }
double softplus(double x) { return std::log1p(std::exp(x)); }

double activated(const std::string& name, double x) {
  if (name == "relu") return std::max(x, 0.0);
  if (name == "relu2") return x * std::max(x, 0.0);
  if (name == "relu6") return std::clamp(x, 0.0, 6.0);
  if (name == "silu") return silu(x);
  if (name == "gelu") return x * std::erfc(-x / std::sqrt(2.0)) / 2;
  if (name == "hardswish") return x * std::clamp(x + 3, 0.0, 6.0) / 6;
  return x;
}

const char* any_activation() {
  const char* names[] = {"none", "relu", "relu2", "relu6", "silu", "gelu", "hardswish"};
  return names[pick({0, 1, 2, 3, 4, 5, 6})];
}

void turn(double& first, double& second, double angle, double scale) {
  const double cosine = scale * std::cos(angle), sine = scale * std::sin(angle), old = first;
  first = old * cosine - second * sine;
  second = old * sine + second * cosine;
}

}  // namespace ssmrt::testing
