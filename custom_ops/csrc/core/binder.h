// Checks one call against its op's schema and turns its tensors into kernel arguments.
#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "core/bucket.h"
#include "core/call.h"

namespace ssmrt {

// Every method that names an input checks it, and throws InvalidArgument with the op, what it needs
// and what it got. An absent optional input gives a null pointer.
class Binder {
 public:
  Binder(const Schema& schema, Call& call, DeviceMemory& memory);

  DType type() const { return schema_.takes_activations() ? inputs_[0].type : DType::kFloat32; }
  DType type(std::string_view name) const { return input(name).type; }
  bool has(std::string_view name) const { return input(name).type != DType::kAbsent; }
  const Shape& shape(std::string_view name) const { return input(name).shape; }
  // The shape of an input that must have `rank` axes.
  const Shape& shape(std::string_view name, size_t rank) const;
  // The last `axes` sizes of an input, which must be positive.
  Shape last_sizes(std::string_view name, size_t axes) const;

  template <typename T>
  const T* data(std::string_view name, const Shape& expected) const {
    return static_cast<const T*>(contiguous(name, expected));
  }
  Rows rows(std::string_view name, const Shape& tokens, const Shape& row) const;
  const int32_t* upload(std::string_view name) const;

  // The token axes of an input whose rows have `row_axes`: (tokens) if there are offsets, else
  // (batch, length).
  Shape token_axes(std::string_view name, size_t row_axes) const;
  // Checks whichever of offsets, slots and past_lengths the op has. If the call has a ring, the
  // result has only the long sequences (core/packing.h).
  Sequences sequences(const Shape& tokens) const;

  void* output(size_t index, const Shape& shape);
  // Checks a state input and the slots into it, and allocates its output.
  State state(std::string_view name, size_t index, const Sequences& sequences, const Shape& row);
  // An output that starts as the input `name` and is then updated in place.
  void* updated(std::string_view name, size_t index, const Shape& shape);
  // Whether any output has an element.
  bool has_work() const { return has_work_; }
  bool may_be_replayed() const { return call_.may_be_replayed(); }

  template <typename T>
  const T& attribute(std::string_view name) const {
    return std::get<T>(attribute_value(name));
  }
  int64_t integer(std::string_view name, int64_t least, int64_t most) const;
  bool flag(std::string_view name) const { return integer(name, 0, 1) != 0; }
  float real(std::string_view name) const;
  // The position of a text attribute among `choices`.
  size_t choice(std::string_view name, std::initializer_list<std::string_view> choices) const;
  Activation activation() const;

  template <typename... Parts>
  void require(bool holds, const Parts&... message) const {
    if (!holds) fail((std::string() + ... + text(message)));
  }

 private:
  static std::string text(std::string_view words) { return std::string(words); }
  static std::string text(int64_t number) { return std::to_string(number); }
  static std::string text(const Shape& shape);
  static std::string text(DType type);
  [[noreturn]] void fail(const std::string& message) const;

  const Tensor& input(std::string_view name) const;
  const void* contiguous(std::string_view name, const Shape& expected) const;
  const AttributeValue& attribute_value(std::string_view name) const;

  const Schema& schema_;
  Call& call_;
  DeviceMemory& memory_;
  std::vector<Tensor> inputs_;
  bool has_work_ = false;
};

}  // namespace ssmrt
