#include "compiler/module/evaluate.h"

#include <cmath>
#include <cstring>

#include "compiler/memory_plan.h"
#include "compiler/module/arguments.h"
#include "core/floats.h"
#include "cpu/module/kernels.h"

namespace ssmrt::module {
namespace {

constexpr int64_t kMostLoaded = 1 << 28;

char* first_element(const Program& program, const View& view) {
  char* const data = program[view].host.get();
  if (!data) throw std::logic_error("a value is needed before it has been computed");
  return data + view.offset * bytes_of(view.type);
}

// Calls visit(offset) for each element, in the order of the view's axes.
template <class Visit>
void for_each_offset(const View& view, const Visit& visit) {
  const int64_t count = view.elements();
  if (view.is_contiguous()) {
    for (int64_t offset = 0; offset < count; ++offset) visit(offset);
    return;
  }
  Ints index(view.shape.size());
  for (int64_t done = 0, offset = 0; done < count; ++done) {
    visit(offset);
    for (int64_t axis = view.rank() - 1; axis >= 0; --axis) {
      offset += view.strides[axis];
      if (++index[axis] < view.shape[axis]) break;
      offset -= view.strides[axis] * std::exchange(index[axis], 0);
    }
  }
}

int64_t to_integer(int64_t value) { return value; }
int64_t to_integer(double value) {
  return std::abs(value) < 0x1p63 ? static_cast<int64_t>(value) : INT64_MIN;
}

template <class V>
std::vector<V> load(const Program& program, const View& view) {
  // A broadcast may have any size without taking memory.
  if (view.elements() > kMostLoaded) throw graph::OutOfMemory("a constant", 8.0 * view.elements());
  std::vector<V> values(view.elements());
  if (values.empty()) return values;
  const char* const data = first_element(program, view);
  const auto load_as = [&](auto zero, const auto& convert) {
    V* next = values.data();
    const auto* stored = reinterpret_cast<const decltype(zero)*>(data);
    for_each_offset(view, [&](int64_t offset) { *next++ = convert(stored[offset]); });
  };
  const auto from_real = [](double value) -> V {
    if constexpr (std::is_integral_v<V>) return to_integer(value);
    return static_cast<V>(value);
  };
  const auto from_integer = [](int64_t value) { return static_cast<V>(value); };
  const DType type = view.type;
  if (type == DType::kFloat32) {
    load_as(float{}, from_real);
  } else if (type == kFloat64) {
    load_as(double{}, from_real);
  } else if (is_real(type)) {
    load_as(uint16_t{}, [&](uint16_t bits) { return from_real(upcast_bits(bits, type)); });
  } else if (type == DType::kInt64) {
    load_as(int64_t{}, from_integer);
  } else if (type == DType::kInt32) {
    load_as(int32_t{}, from_integer);
  } else {
    type == kInt8 ? load_as(int8_t{}, from_integer) : load_as(uint8_t{}, from_integer);
  }
  return values;
}

template <class V>
void store(const Program& program, const View& view, const std::vector<V>& values) {
  if (values.empty()) return;
  char* const data = first_element(program, view);
  const auto store_as = [&](const auto& convert) {
    const V* next = values.data();
    auto* stored = reinterpret_cast<decltype(convert(V{}))*>(data);
    for_each_offset(view, [&](int64_t offset) { stored[offset] = convert(*next++); });
  };
  if (view.type == DType::kFloat32) {
    store_as([](V value) { return static_cast<float>(value); });
  } else if (view.type == kFloat64) {
    store_as([](V value) { return static_cast<double>(value); });
  } else if (is_real(view.type)) {
    throw std::logic_error("only the kernels round to 16 bits");
  } else if (view.type == DType::kInt64) {
    store_as([](V value) { return to_integer(value); });
  } else if (view.type == DType::kInt32) {
    store_as([](V value) { return static_cast<int32_t>(to_integer(value)); });
  } else if (view.type == DType::kBool) {
    store_as([](V value) { return static_cast<uint8_t>(value != 0); });
  } else {
    store_as([](V value) { return static_cast<uint8_t>(to_integer(value)); });
  }
}

// The opcodes that integers and reals share. Integers wrap around.
template <class V>
V apply_exact(Opcode opcode, V v, V w) {
  using Wrapping = std::conditional_t<std::is_integral_v<V>, uint64_t, V>;
  const auto a = static_cast<Wrapping>(v), b = static_cast<Wrapping>(w);
  switch (opcode) {
      // clang-format off
    case Opcode::kAbs: return static_cast<V>(v < 0 ? 0 - a : a);
    case Opcode::kSign: return v > 0 ? 1 : v < 0 ? -1 : v;
    case Opcode::kLoad: return w;
    case Opcode::kAdd: return static_cast<V>(a + b);
    case Opcode::kSubtract: return static_cast<V>(a - b);
    case Opcode::kMultiply: return static_cast<V>(a * b);
    case Opcode::kDivide: return w == -1 ? static_cast<V>(0 - a) : v / w;
    case Opcode::kMin: return w < v || w != w ? w : v;
    case Opcode::kMax: return w > v || w != w ? w : v;
    case Opcode::kEqual: return v == w;
    case Opcode::kLess: return v < w;
    case Opcode::kLessOrEqual: return v <= w;
    case Opcode::kAnd: return v != 0 && w != 0;
    case Opcode::kOr: return v != 0 || w != 0;
    default: throw std::logic_error("an instruction cannot be evaluated on the host");
      // clang-format on
  }
}

int64_t apply(Opcode opcode, int64_t v, int64_t w) {
  if (opcode == Opcode::kDivide && w == 0) throw InvalidArgument("it divides an integer by zero");
  return apply_exact(opcode, v, w);
}

double apply(Opcode opcode, double v, double w) {
  switch (opcode) {
      // clang-format off
    case Opcode::kCeil: return std::ceil(v);
    case Opcode::kCos: return std::cos(v);
    case Opcode::kErf: return std::erf(v);
    case Opcode::kExp: return std::exp(v);
    case Opcode::kFloor: return std::floor(v);
    case Opcode::kIsNan: return std::isnan(v);
    case Opcode::kLog: return std::log(v);
    case Opcode::kRound: return std::nearbyint(v);
    case Opcode::kSin: return std::sin(v);
    case Opcode::kSoftplus: return std::max(v, 0.0) + std::log1p(std::exp(-std::abs(v)));
    case Opcode::kSqrt: return std::sqrt(v);
    case Opcode::kTanh: return std::tanh(v);
    case Opcode::kPower: return std::pow(v, w);
    default: return apply_exact(opcode, v, w);
      // clang-format on
  }
}

// An fp32 sum, product, quotient or root that is computed in fp64 and then rounded is exactly
// fp32's, so sizes that depend on one are those that onnxruntime gets.
template <class V>
void interpret(const Program& program, const ElementwiseStep& step) {
  std::vector<std::vector<V>> inputs;
  for (const View& input : step.inputs) inputs.push_back(load<V>(program, input));
  std::vector<V> values = step.instructions.empty() ? std::move(inputs[0]) : inputs[0], saved;
  for (const Instruction& next : step.instructions) {
    if (next.opcode == Opcode::kSave) {
      saved = values;
      continue;
    }
    for (size_t at = 0; at < values.size(); ++at) {
      V v = values[at];
      V w = next.operand == Instruction::kConstant ? static_cast<V>(next.constant)
            : next.operand == Instruction::kSaved  ? saved[at]
                                                   : inputs[next.operand][at];
      if (next.swapped) std::swap(v, w);
      values[at] = next.opcode != Opcode::kSelect    ? apply(next.opcode, v, w)
                   : inputs[next.condition][at] != 0 ? v
                                                     : w;
    }
  }
  store(program, step.y, values);
}

bool needs_kernel(const ElementwiseStep& step) {
  constexpr int64_t kManyElements = 1024;
  const auto is_function = [](const Instruction& next) { return next.opcode == Opcode::kFunction; };
  const auto is_taken = [](const View& view) { return kernels_take(view.type); };
  if (!is_taken(step.y) || !std::all_of(step.inputs.begin(), step.inputs.end(), is_taken)) {
    return false;
  }
  return step.y.elements() >= kManyElements || size_of(step.y.type) == 2 ||
         std::any_of(step.instructions.begin(), step.instructions.end(), is_function);
}

}  // namespace

void evaluate(const Program& program, ElementwiseStep step) {
  if (!needs_kernel(step)) {
    return step.is_integer ? interpret<int64_t>(program, step) : interpret<double>(program, step);
  }
  merge_axes(step);
  std::vector<char*> addresses;
  Step renumbered = std::move(step);
  for_each_view(renumbered, [&](View& view, bool) {
    addresses.push_back(first_element(program, view));
    view.buffer = static_cast<int>(addresses.size()) - 1;
    view.offset = 0;
  });
  const auto in_turn = [](const void*, size_t count, void (*task)(void*, size_t), void* data) {
    for (size_t index = 0; index < count; ++index) task(data, index);
  };
  Untuned chooser;
  cpu::run(std::get<Elementwise>(Arguments(addresses, nullptr).of(renumbered).arguments),
           {in_turn, nullptr, 1, &chooser});
}

void evaluate(const Program& program, const GatherStep& step) {
  const Ints indices = read_integers(program, step.indices);
  const View &x = step.x, &y = step.y;
  const char* const from = first_element(program, x);
  char* const to = first_element(program, y);
  const int64_t size = bytes_of(x.type);
  for (int64_t o = 0; o < y.shape[0]; ++o) {
    for (int64_t i = 0; i < y.shape[1]; ++i) {
      const int64_t index = indices[i] < 0 ? indices[i] + x.shape[1] : indices[i];
      for (int64_t j = 0; j < y.shape[2]; ++j) {
        std::memcpy(to + size * (o * y.strides[0] + i * y.strides[1] + j * y.strides[2]),
                    from + size * (o * x.strides[0] + index * x.strides[1] + j * x.strides[2]),
                    size);
      }
    }
  }
}

Ints read_integers(const Program& program, const View& view) {
  return load<int64_t>(program, view);
}

std::vector<double> read_reals(const Program& program, const View& view) {
  return load<double>(program, view);
}

void write(const Program& program, const View& view, const Ints& values) {
  store(program, view, values);
}

void write(const Program& program, const View& view, const std::vector<double>& values) {
  store(program, view, values);
}

}  // namespace ssmrt::module
