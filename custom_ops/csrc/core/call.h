// One call of an op, as its caller (onnxruntime, the executor or the C API) presents it.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <functional>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "core/arguments.h"

namespace ssmrt {

// The caller's mistake, as opposed to a failure of the device.
struct InvalidArgument : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// A valid request that this model, device or build cannot serve.
struct Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Shape {
 public:
  static constexpr size_t kMaxRank = 8;

  Shape() = default;
  Shape(const int64_t* sizes, size_t rank) { append(sizes, rank); }
  Shape(std::initializer_list<int64_t> sizes) : Shape(sizes.begin(), sizes.size()) {}

  size_t rank() const { return rank_; }
  const int64_t* begin() const { return sizes_.data(); }
  const int64_t* end() const { return sizes_.data() + rank_; }
  int64_t operator[](size_t axis) const { return sizes_[axis]; }
  bool operator==(const Shape& other) const {
    return std::equal(begin(), end(), other.begin(), other.end());
  }
  Shape operator+(const Shape& inner) const {
    Shape joined = *this;
    joined.append(inner.begin(), inner.rank());
    return joined;
  }
  int64_t elements() const {
    int64_t product = 1;
    for (int64_t size : *this) product *= size;
    return product;
  }

 private:
  void append(const int64_t* sizes, size_t count) {
    if (count > kMaxRank - rank_) throw InvalidArgument("a tensor may have at most 8 axes");
    std::copy_n(sizes, count, sizes_.begin() + rank_);
    rank_ += count;
  }

  std::array<int64_t, kMaxRank> sizes_{};
  size_t rank_ = 0;
};

struct Tensor {
  const void* data = nullptr;
  DType type = DType::kAbsent;
  Shape shape;
  int64_t row_stride = 0;  // elements between tokens, or 0 when contiguous
};

// What an input or output holds. Indices are int32 and always in host memory. kState is fp32 in a
// model file, but the caller may keep it in bf16. kWeights has the activations' type in a model
// file, but under fp32 activations the caller may keep it in 16 bits.
enum class Holds { kActivations, kFloat32, kBool, kIndices, kBytes, kState, kWeights };
enum class Presence { kRequired, kOptional };

struct Port {
  std::string_view name;
  Holds holds;
  Presence presence = Presence::kRequired;

  DType type(DType activations) const {
    constexpr DType kFixed[] = {DType::kAbsent, DType::kFloat32, DType::kBool,
                                DType::kInt32,  DType::kUInt8,   DType::kFloat32};
    const bool follows = holds == Holds::kActivations || holds == Holds::kWeights;
    return follows ? activations : kFixed[static_cast<int>(holds)];
  }
};

// An output, with its shape as far as the compiler must know it to plan memory before any call.
struct OutputPort : Port {
  // Shaped like the input `like`, and absent if that is. `last_size` may name an attribute, which
  // then replaces the last size of activations, or adds an axis to indices.
  static OutputPort shaped_like(std::string_view name, Holds holds, std::string_view like,
                                const char* last_size = nullptr,
                                Presence presence = Presence::kRequired) {
    return {{name, holds, presence}, like, last_size, false};
  }
  // The new value of the state input `state`. The caller may give the same memory for both.
  static OutputPort updating(std::string_view name, Holds holds, std::string_view state) {
    return {{name, holds}, state, nullptr, true};
  }
  // Only the op's `bind` knows its shape, so the compiler does not take the op.
  static OutputPort unplanned(std::string_view name, Holds holds) {
    return {{name, holds}, {}, nullptr, false};
  }

  std::string_view like;
  const char* last_size;
  bool is_state;

 private:
  OutputPort(Port port, std::string_view input, const char* attribute, bool state)
      : Port(port), like(input), last_size(attribute), is_state(state) {}
};

using AttributeValue = std::variant<int64_t, float, std::string, std::vector<int64_t>>;

struct Attribute {
  const char* name;
  AttributeValue value;
};

// An op's signature. If it takes activations, they come first and set the type of the others.
struct Schema {
  const char* type;
  std::vector<Port> inputs;
  std::vector<OutputPort> outputs;
  std::vector<Attribute> defaults;
  // Whether its activations may have gaps between tokens. Those of an op with `offsets` always may.
  bool takes_strided_tokens = false;

  // The number of inputs if there is none of this name.
  size_t input_index(std::string_view name) const {
    const auto has_name = [&](const Port& port) { return port.name == name; };
    return std::find_if(inputs.begin(), inputs.end(), has_name) - inputs.begin();
  }
  bool takes_activations() const { return inputs[0].holds == Holds::kActivations; }
};

class Call {
 public:
  virtual ~Call() = default;

  // The schema's attributes, in its order, with the node's values.
  virtual const std::vector<Attribute>& attributes() const = 0;
  virtual Tensor input(size_t index) = 0;
  // The memory of a contiguous output.
  virtual void* output(size_t index, DType type, const Shape& shape) = 0;
  // Whether this call may be captured and replayed. The sizes in `Sequences` then stay the same,
  // but the values of every index input may change.
  virtual bool may_be_replayed() const { return false; }
  // How a context has laid out this step, and this op's ring of last inputs; null in other calls.
  virtual const Packing* packing() const { return nullptr; }
  virtual const Ring* ring() const { return nullptr; }
};

// Indices in host memory, and a copy of them that is already on the device.
struct Mirror {
  const int32_t* host = nullptr;
  const int32_t* device = nullptr;
  int64_t count = 0;

  bool holds(const int32_t* indices) const {
    return !std::less<>()(indices, host) && std::less<>()(indices, host + count);
  }
  const int32_t* on_device(const int32_t* indices) const { return device + (indices - host); }
};

// What validation needs from the device that will run the kernel.
class DeviceMemory {
 public:
  virtual void copy(void* to, const void* from, int64_t bytes) = 0;
  // Makes host indices readable by this call's kernels.
  virtual const int32_t* upload(const int32_t* indices, int64_t count) = 0;

 protected:
  ~DeviceMemory() = default;
};

}  // namespace ssmrt
