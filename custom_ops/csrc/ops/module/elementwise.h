// A chain of elementwise operations on tensors that broadcast. With no instructions it is a copy, a
// cast or a transpose.
#pragma once

#include "ops/module/strided.h"
#include "ops/pointwise.h"

namespace ssmrt {

// Each replaces the value v. Comparisons and logic give 0 or 1.
enum class Opcode : int8_t {
  // Of v alone.
  kFunction,  // the instruction's `function`
  kAbs,
  kCeil,
  kCos,
  kErf,
  kExp,
  kFloor,
  kIsNan,
  kLog,
  kRound,  // halves to even
  kSign,
  kSin,
  kSoftplus,
  kSqrt,
  kTanh,
  kSave,  // keeps v, for later instructions to read as kSaved
  // Of v and the operand w.
  kLoad,  // w
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,  // integers round towards zero, and give 0 for a divisor of 0
  kPower,
  kMin,  // these two pass a NaN on
  kMax,
  kEqual,
  kLess,
  kLessOrEqual,
  kAnd,
  kOr,
  kSelect,  // v where the input `condition` is not 0, and w elsewhere
};

struct Instruction {
  static constexpr int8_t kConstant = -1, kSaved = -2;

  Opcode opcode;
  int8_t operand = kConstant;  // or the index of an input
  bool swapped = false;        // v and w change places
  int8_t condition = 0;
  Function function = Function::kNone;
  double constant = 0;
};

// v starts as inputs[0], passes through the instructions and is stored in y. Tensors may be of any
// type. A float is stored to an integer by truncation, and anything to a bool as v != 0.
struct Elementwise {
  static constexpr int kMaxInputs = 6, kMaxInstructions = 16;

  // At least one axis. They are in the order of y's strides, largest first, and merged where every
  // tensor allows it.
  int rank;
  int64_t sizes[kMaxAxes];
  bool is_integer;  // v is an int64 and not an fp32, and only exact opcodes occur
  int input_count, instruction_count;
  Strided inputs[kMaxInputs], y;
  Instruction instructions[kMaxInstructions];
};

}  // namespace ssmrt
