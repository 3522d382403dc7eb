#include "core/binder.h"

#include <cmath>

#include "core/packing.h"

namespace ssmrt {
namespace {

// Whether no product of these sizes can overflow. This needs a check because an empty tensor takes
// no memory, so nothing else bounds its other sizes.
bool is_possible(const Shape& shape) {
  double elements = 1;
  for (int64_t size : shape) {
    if (size < 0) return false;
    elements *= static_cast<double>(std::max<int64_t>(size, 1));
  }
  return elements < 0x1p56;
}

// Shortens a string from a model file, and makes it safe to print in an error message.
std::string printable(std::string_view text) {
  std::string shown(text.substr(0, 40));
  for (char& letter : shown) letter = letter >= ' ' && letter <= '~' ? letter : '?';
  return shown;
}

}  // namespace

Binder::Binder(const Schema& schema, Call& call, DeviceMemory& memory)
    : schema_(schema), call_(call), memory_(memory) {
  inputs_.reserve(schema.inputs.size());
  for (const Port& port : schema.inputs) {
    const Tensor& given = inputs_.emplace_back(call.input(inputs_.size()));
    if (given.type == DType::kAbsent) {
      require(port.presence == Presence::kOptional, "the input ", port.name, " is missing");
      continue;
    }
    require(type() == DType::kFloat32 || type() == DType::kFloat16 || type() == DType::kBFloat16,
            port.name, " must be fp32, fp16 or bf16, but is ", type());
    const bool is_bf16_state = port.holds == Holds::kState && given.type == DType::kBFloat16;
    const bool is_narrow_weight =
        port.holds == Holds::kWeights && type() == DType::kFloat32 && size_of(given.type) == 2;
    require(given.type == port.type(type()) || is_bf16_state || is_narrow_weight, port.name,
            " must be ", port.type(type()), ", but is ", given.type);
    require(is_possible(given.shape), port.name, " cannot have shape ", given.shape);
  }
}

const Tensor& Binder::input(std::string_view name) const {
  static const Tensor kAbsent;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (schema_.inputs[i].name == name) return inputs_[i];
  }
  return kAbsent;
}

const Shape& Binder::shape(std::string_view name, size_t rank) const {
  const Shape& given = shape(name);
  require(given.rank() == rank, name, " must have ", rank, " axes, but has shape ", given);
  return given;
}

Shape Binder::last_sizes(std::string_view name, size_t axes) const {
  const Shape& given = shape(name);
  require(given.rank() >= axes, name, " must have at least ", axes, " axes, but has shape ", given);
  const Shape last(given.end() - axes, axes);
  for (int64_t size : last) {
    require(size > 0, "the last ", axes, " axes of ", name, " must not be empty: ", given);
  }
  return last;
}

const void* Binder::contiguous(std::string_view name, const Shape& expected) const {
  require(input(name).row_stride == 0, name, " must be contiguous");
  return rows(name, {}, expected).data;
}

Rows Binder::rows(std::string_view name, const Shape& tokens, const Shape& row) const {
  const Tensor& given = input(name);
  if (given.type == DType::kAbsent) return {};
  const Shape expected = tokens + row;
  require(given.shape == expected, name, " must have shape ", expected, ", but has ", given.shape);
  require(given.row_stride == 0 || given.row_stride >= row.elements(), "the rows of ", name,
          " overlap");
  return {given.data, given.row_stride ? given.row_stride : row.elements()};
}

const int32_t* Binder::upload(std::string_view name) const {
  if (!has(name)) return nullptr;
  return memory_.upload(static_cast<const int32_t*>(input(name).data), shape(name).elements());
}

Shape Binder::token_axes(std::string_view name, size_t row_axes) const {
  const size_t axes = has("offsets") ? 1 : 2;
  const Shape& given = shape(name);
  require(given.rank() == axes + row_axes, name, " must have ", axes + row_axes, " axes ",
          axes == 1 ? "when packed" : "without offsets", ", but has shape ", given);
  return Shape(given.begin(), axes);
}

Sequences Binder::sequences(const Shape& tokens) const {
  if (!has("offsets")) {
    require(!has("slots") && !has("past_lengths"), "slots and past_lengths need offsets");
    return {tokens[0], tokens.elements(), tokens[1]};
  }
  const int64_t count = shape("offsets", 1)[0] - 1;
  require(count >= 0, "offsets must not be empty");
  const int32_t* offsets = data<int32_t>("offsets", {count + 1});
  const Packing* packing = call_.packing();
  const bool is_padded = packing && packing->is_padded;
  require(
      offsets[0] == 0 && (is_padded ? offsets[count] <= tokens[0] : offsets[count] == tokens[0]),
      "offsets must run from 0 to the ", tokens[0], " tokens, but run from ", offsets[0], " to ",
      offsets[count]);
  const int32_t* past = data<int32_t>("past_lengths", {count});
  int64_t max_length = 0;
  for (int64_t b = 0; b < count; ++b) {
    require(offsets[b] <= offsets[b + 1], "offsets must not decrease, but ", offsets[b],
            " is followed by ", offsets[b + 1]);
    if (past) require(past[b] >= 0, "past_lengths must not be negative, but holds ", past[b]);
    max_length = std::max<int64_t>(max_length, offsets[b + 1] - offsets[b]);
  }
  if (const int32_t* slots = data<int32_t>("slots", {count})) {
    std::vector<int32_t> sorted(slots, slots + (packing ? packing->sequences : count));
    std::sort(sorted.begin(), sorted.end());
    const auto twice = std::adjacent_find(sorted.begin(), sorted.end());
    if (twice != sorted.end()) fail("slots must be distinct, but " + text(*twice) + " is repeated");
  }
  Sequences all{count,
                tokens[0],
                packing ? packing->max_length : max_length,
                upload("offsets"),
                upload("slots"),
                upload("past_lengths"),
                is_padded};
  if (call_.ring()) {  // the replay kernel takes the short sequences
    all.count = packing->prefills;
    if (!is_padded) all.tokens = offsets[all.count];
  }
  return all;
}

void* Binder::output(size_t index, const Shape& shape) {
  require(is_possible(shape), "an output of shape ", shape, " is too large");
  has_work_ |= shape.elements() > 0;
  const OutputPort& port = schema_.outputs[index];
  const bool follows_input = port.is_state && has(port.like);
  return call_.output(index, follows_input ? input(port.like).type : port.type(type()), shape);
}

State Binder::state(std::string_view name, size_t index, const Sequences& sequences,
                    const Shape& row) {
  const DType stored = has(name) ? input(name).type : DType::kFloat32;
  if (!has("slots")) {
    const Shape whole = Shape{sequences.count} + row;
    const void* in = contiguous(name, whole);
    return {in, output(index, whole), row.elements(), stored};
  }
  require(has(name), "slots need the pool ", name);
  const int64_t pool_size = shape(name, row.rank() + 1)[0];
  const int32_t* slots = data<int32_t>("slots", shape("slots"));
  const int64_t count = call_.packing() ? call_.packing()->sequences : sequences.count;
  for (int64_t b = 0; b < count; ++b) {
    require(slots[b] >= 0 && slots[b] < pool_size, "slot ", slots[b], " is outside the pool of ",
            pool_size);
  }
  const Shape whole = Shape{pool_size} + row;
  if (pool_size == sequences.count) {  // every row is rewritten, so none needs copying
    const void* in = contiguous(name, whole);
    return {in, output(index, whole), row.elements(), stored};
  }
  void* pool = updated(name, index, whole);
  return {pool, pool, row.elements(), stored};
}

void* Binder::updated(std::string_view name, size_t index, const Shape& shape) {
  const void* before = contiguous(name, shape);
  void* after = output(index, shape);
  const int64_t bytes = shape.elements() * size_of(input(name).type);
  if (after != before && bytes > 0) memory_.copy(after, before, bytes);
  return after;
}

const AttributeValue& Binder::attribute_value(std::string_view name) const {
  for (const Attribute& attribute : call_.attributes()) {
    if (attribute.name == name) return attribute.value;
  }
  throw std::logic_error(text(name) + " is not in the schema of " + schema_.type);
}

int64_t Binder::integer(std::string_view name, int64_t least, int64_t most) const {
  const int64_t value = attribute<int64_t>(name);
  require(value >= least && value <= most, name, " must be from ", least, " to ", most, ", but is ",
          value);
  return value;
}

float Binder::real(std::string_view name) const {
  const float value = attribute<float>(name);
  require(!std::isnan(value), name, " must be a number");
  return value;
}

size_t Binder::choice(std::string_view name,
                      std::initializer_list<std::string_view> choices) const {
  const std::string& value = attribute<std::string>(name);
  const auto found = std::find(choices.begin(), choices.end(), value);
  if (found != choices.end()) return found - choices.begin();
  std::string known;
  for (std::string_view option : choices) known += (known.empty() ? "" : ", ") + text(option);
  fail(text(name) + " must be one of " + known + ", but is '" + printable(value) + "'");
}

Activation Binder::activation() const {
  return static_cast<Activation>(
      choice("activation", {"none", "relu", "relu2", "relu6", "silu", "gelu", "hardswish"}));
}

std::string Binder::text(const Shape& shape) {
  std::string sizes;
  for (int64_t size : shape) sizes += (sizes.empty() ? "" : ", ") + text(size);
  return "(" + sizes + ")";
}

std::string Binder::text(DType type) {
  switch (type) {
    case DType::kFloat32:
      return "fp32";
    case DType::kFloat16:
      return "fp16";
    case DType::kBFloat16:
      return "bf16";
    case DType::kInt32:
      return "int32";
    case DType::kUInt8:
      return "uint8";
    case DType::kBool:
      return "bool";
    default:
      return "another type";
  }
}

void Binder::fail(const std::string& message) const {
  throw InvalidArgument(std::string(schema_.type) + ": " + message);
}

}  // namespace ssmrt
