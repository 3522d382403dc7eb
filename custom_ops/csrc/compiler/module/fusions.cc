#include "compiler/module/fusions.h"

namespace ssmrt::module {

Sweep::Sweep(Program& swept) : program(swept), uses_(swept.buffers.size()) {
  for (size_t at = 0; at < program.steps.size(); ++at) {
    replace(static_cast<int>(at), std::exchange(program.steps[at], {}));
  }
}

int Sweep::only_writer(const View& view) const {
  const std::vector<int>& writers = uses(view).writers;
  return program[view].place == Place::kArena && writers.size() == 1 ? writers[0] : -1;
}

int Sweep::private_writer(const View& view, int reader) const {
  const std::vector<int>& readers = uses(view).readers;
  return readers.size() == 1 && readers[0] == reader ? only_writer(view) : -1;
}

bool Sweep::is_ready(const View& view, int at) const {
  return !view || uses(view).writers.empty() || uses(view).writers.back() < at;
}

void Sweep::replace(int at, Step step) {
  const auto steps_of = [&](const View& view, bool is_written) -> std::vector<int>& {
    return is_written ? uses_[view.buffer].writers : uses_[view.buffer].readers;
  };
  for_each_view(program.steps[at], [&](const View& view, bool is_written) {
    std::vector<int>& steps = steps_of(view, is_written);
    steps.erase(std::lower_bound(steps.begin(), steps.end(), at));
  });
  program.steps[at] = std::move(step);
  for_each_view(program.steps[at], [&](const View& view, bool is_written) {
    std::vector<int>& steps = steps_of(view, is_written);
    steps.insert(std::lower_bound(steps.begin(), steps.end(), at), at);
  });
}

void Sweep::remove_unread_steps() {
  for (int at = static_cast<int>(program.steps.size()) - 1; at >= 0; --at) {
    bool is_read = false;
    for_each_view(program.steps[at], [&](const View& view, bool is_written) {
      is_read |=
          is_written && (program[view].place == Place::kOutput || !uses(view).readers.empty());
    });
    if (!is_read) remove(at);
  }
}

std::vector<Operands> operands_of(const ElementwiseStep* step, Opcode opcode) {
  if (!step || !step->is(opcode) || step->inputs.size() != 2 ||
      step->instructions[0].operand != 1 || !is_real(step->y.type) ||
      !is_real(step->inputs[0].type) || !is_real(step->inputs[1].type)) {
    return {};
  }
  return {{step->inputs[0], step->inputs[1]}, {step->inputs[1], step->inputs[0]}};
}

}  // namespace ssmrt::module
