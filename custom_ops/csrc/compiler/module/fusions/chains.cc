// The rule "chains": an elementwise step joins the one step that reads its result, across any
// transposes and reshapes between them.
#include "compiler/module/fusions.h"

namespace ssmrt::module {
namespace {

// Whether the value that the producer holds is what storing and loading it would give, apart from
// rounding. A step that stores a bool always holds 0 or 1.
bool keeps_its_value(const ElementwiseStep& producer, const ElementwiseStep& reader) {
  if (producer.is_copy() || reader.is_copy()) return true;
  const DType type = producer.y.type;
  // A model that casts down and up again wants that rounding.
  const bool only_rounds =
      size_of(type) == 2 && producer.inputs[0].type != type && reader.y.type != type;
  if (only_rounds || producer.is_integer != reader.is_integer) return false;
  return type == DType::kBool || (producer.is_integer ? type == DType::kInt64 : is_real(type));
}

// Gives both steps one shape, so that the reader's input `port` is the producer's y.
bool align(const Program& program, ElementwiseStep& producer, ElementwiseStep& reader,
           size_t port) {
  const auto move = [](ElementwiseStep& step, View from, View to) {
    ElementwiseStep moved = step;
    for (size_t at = 0; at <= moved.inputs.size(); ++at) {
      View& view = at < moved.inputs.size() ? moved.inputs[at] : moved.y;
      std::optional<View> counterpart = remap(from, view, to);
      if (!counterpart) return false;
      view = *std::move(counterpart);
    }
    step = std::move(moved);
    return true;
  };
  const View read = reader.inputs[port];
  return move(producer, producer.y, read) ||
         (program.is_whole(read) && move(reader, read, producer.y));
}

bool reads(const Instruction& next, size_t port) { return next.operand == static_cast<int>(port); }

bool tests(const Instruction& next, size_t port) {
  return next.opcode == Opcode::kSelect && next.condition == static_cast<int>(port);
}

std::optional<ElementwiseStep> join(const ElementwiseStep& producer, const ElementwiseStep& reader,
                                    size_t port) {
  ElementwiseStep fused = producer;
  fused.y = reader.y;
  if (reader.is_copy()) return fused;
  std::vector<Instruction> rest = reader.instructions;
  const auto count = [&](auto uses) {
    return std::count_if(rest.begin(), rest.end(), [&](auto& next) { return uses(next, port); });
  };
  const auto number_of = [&](const View& view) {
    const auto found = std::find(fused.inputs.begin(), fused.inputs.end(), view);
    const auto number = static_cast<int8_t>(found - fused.inputs.begin());
    if (found == fused.inputs.end()) fused.inputs.push_back(view);
    return number;
  };
  if (count(tests)) return std::nullopt;

  // The producer leaves its result in v. It is saved unless the reader needs it only there.
  if (port != 0 && count(reads) == 1 && reads(rest[0], port) && rest[0].opcode != Opcode::kLoad) {
    rest[0].operand = 0;
    rest[0].swapped = !rest[0].swapped;
  } else if (port != 0 || count(reads)) {
    if (count([](const Instruction& next, size_t) { return next.opcode == Opcode::kSave; })) {
      return std::nullopt;
    }
    if (port != 0) rest.insert(rest.begin(), with_input(Opcode::kLoad, 0));
    rest.insert(rest.begin(), {Opcode::kSave});
  }
  for (Instruction& next : rest) {
    if (next.opcode == Opcode::kSelect) next.condition = number_of(reader.inputs[next.condition]);
    if (next.operand < 0) continue;
    next.operand = reads(next, port) ? Instruction::kSaved : number_of(reader.inputs[next.operand]);
  }
  fused.instructions.insert(fused.instructions.end(), rest.begin(), rest.end());
  if (fused.inputs.size() > Elementwise::kMaxInputs ||
      fused.instructions.size() > Elementwise::kMaxInstructions) {
    return std::nullopt;
  }
  return fused;
}

}  // namespace

bool fuse_chain(Sweep& sweep, int at) {
  const ElementwiseStep* given = sweep.step<ElementwiseStep>(at);
  for (size_t port = 0; given && port < given->inputs.size(); ++port) {
    const View& read = given->inputs[port];
    const int writer = sweep.private_writer(read, at);
    const ElementwiseStep* before = sweep.step<ElementwiseStep>(writer);
    // Behind a broadcast, the producer's work would be done again for each repeat.
    if (!before || !keeps_its_value(*before, *given) ||
        (read.elements() > read.distinct_elements() && !before->is_copy())) {
      continue;
    }
    ElementwiseStep producer = *before, reader = *given;
    if (!align(sweep.program, producer, reader, port)) continue;
    std::optional<ElementwiseStep> fused = reader;
    if (producer.is_copy()) {
      fused->inputs[port] = producer.inputs[0];
    } else if (!(fused = join(producer, reader, port))) {
      continue;
    }
    sweep.remove(writer);
    sweep.replace(at, *std::move(fused));
    return true;
  }
  return false;
}

}  // namespace ssmrt::module
