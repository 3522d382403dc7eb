// Adds steps to a program. A step whose inputs are all known runs at once on the host instead, so
// one lowering of an op serves for activations, for the arithmetic on sizes and for constants.
#pragma once

#include "compiler/module/program.h"

namespace ssmrt::module {

// Instructions, with the operand w named in each of its ways.
inline Instruction with_input(Opcode opcode, int input) {
  return {opcode, static_cast<int8_t>(input)};
}
inline Instruction with_saved(Opcode opcode) { return {opcode, Instruction::kSaved}; }
inline Instruction with_constant(Opcode opcode, double constant, bool swapped = false) {
  return {opcode, Instruction::kConstant, swapped, 0, Function::kNone, constant};
}
inline Instruction calling(Function function) {
  return {Opcode::kFunction, Instruction::kConstant, false, 0, function};
}

// A view with its axes joined as (outer, length, inner), where `length` spans the chosen axes.
struct AlongAxes {
  View view;
  Ints outer, chosen, inner;  // the original axes in each, outermost first

  Ints order() const;
};

// Absent if the strides do not allow it.
std::optional<AlongAxes> split_along(const View& x, const Ints& axes);

class Builder {
 public:
  // Throws RunTooLarge once the known values would take more than `most_bytes`.
  Builder(Program& built, int64_t most_bytes) : program(built), bytes_left_(most_bytes) {}

  Program& program;
  // Whether results must be known, however large. Otherwise only small ones are.
  bool must_know = false;

  bool is_known(const View& view) const { return program[view].host || view.elements() == 0; }
  // The value of a known view whose elements are all one, if a double holds it exactly.
  std::optional<double> scalar(const View& view) const;

  // A dense view of a new buffer, for a step that will run on the device.
  View temporary(DType type, const Ints& shape, const Ints& order);
  View temporary(DType type, const Ints& shape) {
    return temporary(type, shape, iota(shape.size()));
  }
  // The same for a step that can also run on the host, and will if the result is known.
  View result(DType type, const Ints& shape, const Ints& order, const std::vector<View>& sources);
  // A contiguous view of a new known buffer, to be filled by the caller.
  View known(DType type, const Ints& shape);
  View constant(DType type, const Ints& shape, const Ints& values);
  View constant(DType type, const Ints& shape, const std::vector<double>& values);
  View filled(DType type, const Ints& shape, double value);

  // Leaves out a step that writes nothing.
  void add(Step step);

  // The inputs broadcast, and the result lies in memory as the largest of them does.
  View map(DType type, std::vector<View> inputs, std::vector<Instruction> instructions);
  View apply(const View& x, std::vector<Instruction> instructions) {
    return map(x.type, {x}, std::move(instructions));
  }
  // A scalar operand becomes a constant of the instruction. The type is a's unless it is given.
  View binary(Opcode opcode, const View& a, const View& b, DType type = DType::kAbsent);
  View select(const View& condition, const View& a, const View& b);
  View cast(const View& x, DType type);

  void copy(const View& from, const View& to);
  View copied(const View& x, const Ints& order);
  View contiguous(const View& x) { return x.is_contiguous() ? x : copied(x, iota(x.rank())); }
  // These copy only if the strides leave no other way.
  View reshape(const View& x, const Ints& shape);
  View with_contiguous_rows(const View& x);
  AlongAxes along(const View& x, const Ints& axes);

  View concat(const std::vector<View>& parts, int64_t axis);
  View gather(const View& x, int64_t axis, const View& indices);
  View gather(const View& x, int64_t axis, const Ints& indices);

 private:
  View allocate(Place place, DType type, const Ints& shape, const Ints& order);
  void add_in_slices(const ElementwiseStep& step);
  const View& largest(const std::vector<View>& views) const;

  int64_t bytes_left_;
};

// A run that needs more memory than the option max_run_bytes allows.
struct RunTooLarge : InvalidArgument {
  RunTooLarge() : InvalidArgument("these inputs need more memory than max_run_bytes allows") {}
};

// The sizes of `shape` at `axes`.
Ints sizes_at(const Ints& shape, const Ints& axes);
Ints joined(Ints first, const Ints& second);

}  // namespace ssmrt::module
