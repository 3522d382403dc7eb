// The rule "stores": a temporary that is copied somewhere, such as into a concatenation or an
// output, lives there from the start. The steps that write and read it use that place instead.
#include "compiler/module/fusions.h"

namespace ssmrt::module {
namespace {

// The fastest kernels need each row to start on 16 bytes.
bool is_aligned(const View& view) {
  const auto fits = [&](int64_t elements) { return elements * bytes_of(view.type) % 16 == 0; };
  for (int64_t axis = 0; axis < view.rank(); ++axis) {
    if (view.shape[axis] > 1 && view.strides[axis] != 1 && !fits(view.strides[axis])) return false;
  }
  return fits(view.offset);
}

bool keeps_its_innermost_axis(const View& before, const View& after) {
  for (int64_t axis = 0; axis < before.rank(); ++axis) {
    if (before.shape[axis] > 1 && before.strides[axis] == 1) return after.strides[axis] == 1;
  }
  return true;
}

}  // namespace

bool forward_copy(Sweep& sweep, int at) {
  const ElementwiseStep* copy = sweep.step<ElementwiseStep>(at);
  if (!copy || !copy->is_copy()) return false;
  const View &from = copy->inputs[0], &to = copy->y;
  if (sweep.program[from].place != Place::kArena || !sweep.program.is_whole(from)) return false;

  // One elementwise step may as well transpose as the copy would, but several should not.
  const graph::Uses& uses = sweep.uses(from);
  const bool may_transpose = uses.readers.size() == 1;
  std::map<int, Step> moved;
  for (const std::vector<int>* steps : {&uses.writers, &uses.readers}) {
    for (int other : *steps) {
      if (other != at) moved.emplace(other, sweep.program.steps[other]);
    }
  }
  for (auto& entry : moved) {
    const bool is_elementwise = std::holds_alternative<ElementwiseStep>(entry.second);
    bool fits = true;
    for_each_view(entry.second, [&](View& view, bool) {
      if (view.buffer != from.buffer || view.elements() == 0) return;
      const std::optional<View> there = remap(from, to, view);
      fits &= there &&
              ((is_elementwise && may_transpose) || keeps_its_innermost_axis(view, *there)) &&
              (is_elementwise || is_aligned(*there) || !is_aligned(view));
      if (there) view = *there;
    });
    if (!fits || !has_valid_layouts(entry.second)) return false;
  }
  sweep.remove(at);
  for (auto& [other, step] : moved) sweep.replace(other, std::move(step));
  return true;
}

}  // namespace ssmrt::module
