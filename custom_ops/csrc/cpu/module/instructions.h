// What each instruction of an Elementwise does to a block of values.
#pragma once

#include "cpu/simd/simd.h"
#include "ops/module/elementwise.h"

HWY_BEFORE_NAMESPACE();
namespace ssmrt::cpu::HWY_NAMESPACE {

// `out` is scratch, in which fp32 is written as whole vectors. It may be `v`.
template <class Value>
struct InstructionOperands {
  const Value *v, *w, *condition;  // those that the instruction reads, already swapped
  Value* out;
  int64_t count;
};

void execute(const Instruction& instruction, const InstructionOperands<float>& operands);
void execute(const Instruction& instruction, const InstructionOperands<int64_t>& operands);

}  // namespace ssmrt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
