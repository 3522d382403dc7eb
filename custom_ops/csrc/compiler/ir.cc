#include "compiler/ir.h"

namespace ssmrt::graph {

View OpStep::input(std::string_view name) const {
  const size_t port = op->schema.input_index(name);
  return port < inputs.size() ? inputs[port] : View{};
}

View OpStep::pool_of(size_t port) const {
  const OutputPort& output = op->schema.outputs[port];
  return output.is_state ? input(output.like) : View{};
}

const AttributeValue& OpStep::attribute(std::string_view name) const {
  for (const Attribute& attribute : attributes) {
    if (attribute.name == name) return attribute.value;
  }
  throw std::logic_error(std::string(name) + " is not in the schema of " + op->schema.type);
}

bool OpStep::takes_strided(size_t port, const View& view) const {
  if (op->schema.inputs[port].holds != Holds::kActivations) return false;
  if (input("offsets")) return true;
  // These ops treat every axis but the last as tokens, and need the tokens evenly spaced.
  const bool one_token = view.shape.rank() > 0 && view.shape.end()[-1] == view.width();
  return one_token && op->schema.takes_strided_tokens;
}

View Program::add(Place place, DType type, const Shape& shape, int counted_by) {
  buffers.push_back({place, type, shape.elements(), counted_by, -1, {}});
  return {static_cast<int>(buffers.size()) - 1, 0, shape};
}

const char* name_of(const Step& step) {
  if (const auto* call = std::get_if<OpStep>(&step)) return call->op->schema.type;
  return std::holds_alternative<LinearStep>(step) ? "Linear" : "Pointwise";
}

std::vector<Uses> find_uses(const Program& program) {
  std::vector<Uses> uses(program.buffers.size());
  for (size_t at = 0; at < program.steps.size(); ++at) {
    for_each_view(program.steps[at], [&](const View& view, bool is_written) {
      Uses& own = uses[view.buffer];
      (is_written ? own.writers : own.readers).push_back(static_cast<int>(at));
    });
  }
  return uses;
}

}  // namespace ssmrt::graph
