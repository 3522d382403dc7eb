#include "problem.h"

#include <cstring>

namespace ssmrt::fuzz {
namespace {

// Tensors are cut from one of these, since drawing each element would take longer than the kernel.
// The tame values have either sign and a size from 1/8 to 2; the wild ones are any bits, and the
// extremes of the type.
const Bytes& stock(DType type, bool wild) {
  static std::map<std::pair<DType, bool>, Bytes> stocks;
  Bytes& bytes = stocks[{type, wild}];
  if (!bytes.empty()) return bytes;
  Random random(0);
  bytes.resize(1 << 16);
  const int64_t size = size_of(type);
  const int fraction = type == DType::kFloat32 ? 23 : type == DType::kFloat16 ? 10 : 7;
  const uint64_t sign = uint64_t{1} << (8 * size - 1), step = uint64_t{1} << fraction;
  for (size_t at = 0; at < bytes.size(); at += size) {
    uint64_t bits = random.bits();
    if (type == DType::kBool && !wild) {
      bits &= 1;
    } else if (size > 1 && !wild) {
      bits = (bits & sign) | (sign / 2 - 4 * step + bits % (4 * step));
    } else if (size > 1 && random.one_in(2)) {
      bits = (bits & sign) | random.pick<uint64_t>({0, 1, sign - step - 1, sign - step, sign - 1});
    }
    std::memcpy(&bytes[at], &bits, size);
  }
  return bytes;
}

std::string listed(const Sizes& values) {
  std::string text;
  for (size_t i = 0; i < values.size() && i < 12; ++i) text += " " + std::to_string(values[i]);
  return "(" + text + (values.size() > 12 ? " ...)" : " )");
}
std::string shown(const Sizes& values) { return listed(values); }
std::string shown(const std::string& text) { return text; }
std::string shown(int64_t number) { return std::to_string(number); }
std::string shown(float number) { return std::to_string(number); }

}  // namespace

int64_t product(const Sizes& sizes) {
  int64_t result = 1;
  for (int64_t size : sizes) {
    if (__builtin_mul_overflow(result, size, &result)) result = INT64_MAX;
  }
  return result;
}

Sizes operator+(Sizes outer, const Sizes& inner) {
  outer.insert(outer.end(), inner.begin(), inner.end());
  return outer;
}

Problem::Problem(const RegisteredOp& op, Random& random)
    : op(op),
      random(random),
      vast(random.one_in(6)),
      inputs(op.schema.inputs.size()),
      attributes(op.schema.defaults),
      most_work_(random.one_in(16) ? 1 << 22 : 1 << 16),  // threads share only the larger ones
      activations_(random.pick({DType::kFloat32, DType::kFloat16, DType::kBFloat16})),
      wild_values_(random.one_in(3)) {}

int64_t Problem::size(int64_t most) {
  if (vast && random.one_in(4)) {
    return random.one_in(8) ? INT64_MAX : (int64_t{1} << (12 + random.below(51))) - random.below(2);
  }
  int bits = 0;
  while (most >> bits) ++bits;
  const int64_t power = int64_t{1} << random.below(bits + 1);
  const int64_t drawn = random.one_in(2) ? power - 1 + random.below(3) : 1 + random.below(power);
  return std::clamp<int64_t>(drawn, 1, most);
}

int64_t Problem::count(int64_t most) { return random.one_in(vast ? 2 : 12) ? 0 : size(most); }

void Problem::costs(const Sizes& factors) const {
  if (product(factors) > most_work_) throw Oversized{};
}

size_t Problem::position(std::string_view name) const {
  size_t index = 0;
  while (op.schema.inputs.at(index).name != name) ++index;
  return index;
}

Argument& Problem::input(std::string_view name) { return inputs[position(name)]; }

void Problem::put(std::string_view name, const Sizes& shape) {
  input(name) = {op.schema.inputs[position(name)].type(activations_), shape, 0, 0, {}};
}

void Problem::offer(std::string_view name, const Sizes& shape) {
  const bool required = op.schema.inputs[position(name)].presence == Presence::kRequired;
  if (required || random.one_in(2)) put(name, shape);
}

void Problem::offer_rows(std::string_view name, const Sizes& tokens, const Sizes& row) {
  offer(name, tokens + row);
  if (input(name).type == DType::kAbsent || vast || !random.one_in(4)) return;
  input(name).row = product(row);
  input(name).gap = 1 + random.below(9);
}

void Problem::put_indices(std::string_view name, const Sizes& shape, Sizes values) {
  put(name, shape);
  input(name).indices = std::move(values);
}

void Problem::set(std::string_view name, AttributeValue value) {
  size_t index = 0;
  while (attributes.at(index).name != name) ++index;
  attributes[index].value = std::move(value);
}

Bytes Problem::fill(const Argument& argument) {
  if (argument.type == DType::kAbsent) return {};
  int64_t elements = std::max<int64_t>(product(argument.shape), 0);
  if (elements > kMostBytes / size_of(argument.type)) throw Oversized{};
  if (argument.gap && elements) elements += (elements / argument.row - 1) * argument.gap;

  Bytes bytes(elements * size_of(argument.type));
  const Bytes& source = stock(argument.type, wild_values_ && random.one_in(2));
  const size_t piece = source.size() / 2, start = 4 * random.below(piece / 4);
  for (size_t at = 0; at < bytes.size(); at += piece) {
    std::memcpy(&bytes[at], &source[start], std::min(piece, bytes.size() - at));
  }
  for (size_t i = 0; i < std::min(argument.indices.size(), bytes.size() / 4); ++i) {
    const auto index = static_cast<int32_t>(argument.indices[i]);
    std::memcpy(&bytes[4 * i], &index, 4);
  }
  return bytes;
}

std::string Problem::describe() const {
  std::string text = op.schema.type;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Argument& argument = inputs[i];
    if (argument.type == DType::kAbsent) continue;
    text += "\n  " + std::string(op.schema.inputs[i].name) + ": type " +
            std::to_string(static_cast<int>(argument.type)) + " " + listed(argument.shape);
    if (argument.gap) text += " with gaps of " + std::to_string(argument.gap);
    if (!argument.indices.empty()) text += " = " + listed(argument.indices);
  }
  for (const auto& [name, value] : attributes) {
    text += "\n  " + std::string(name) + " = " +
            std::visit([](const auto& held) { return shown(held); }, value);
  }
  return text;
}

}  // namespace ssmrt::fuzz
