// A node of ai.ssmrt becomes one call of its op, which validates it when it runs.
#include "compiler/lowering/node_reader.h"

namespace ssmrt::graph {
namespace {

const RegisteredOp& op_of(const NodeReader& in) {
  for (const RegisteredOp& op : registered_ops()) {
    if (op.schema.type == in.node.type && !op.schema.outputs[0].like.empty()) return op;
  }
  in.refuse("is not part of a packed language model");
}

void read_attributes(const NodeReader& in, OpStep& step) {
  for (Attribute& attribute : step.attributes) {
    std::visit([&](auto& value) { value = in.attribute(attribute.name, value); }, attribute.value);
  }
}

// Whether all the node's matrices are upcast from one type, in which its kernels can read them.
bool keeps_stored_weights(const NodeReader& in, const std::vector<Port>& ports) {
  std::set<DType> types;
  for (size_t port = 0; port < ports.size(); ++port) {
    if (ports[port].holds != Holds::kWeights) continue;
    types.insert(in.is_upcast(port) ? in.constant(port)->type : DType::kAbsent);
  }
  return types.size() == 1;
}

void read_inputs(const NodeReader& in, OpStep& step) {
  const std::vector<Port>& ports = step.op->schema.inputs;
  in.require(in.node.inputs.size() <= ports.size(), "has too many inputs");
  for (size_t port = 0; port < ports.size(); ++port) {
    const bool present = in.has(port) || ports[port].presence == Presence::kRequired;
    const bool is_stored = ports[port].holds == Holds::kWeights && keeps_stored_weights(in, ports);
    const View view = step.inputs.emplace_back(!present    ? View{}
                                               : is_stored ? in.as_stored(port)
                                                           : in.any(port));
    if (view &&
        (in.program[view].place == Place::kIndices) != (ports[port].holds == Holds::kIndices)) {
      in.refuse("has the wrong kind of tensor as " + std::string(ports[port].name));
    }
  }
  for (size_t port = 0; port < ports.size(); ++port) {
    View& view = step.inputs[port];
    if (!view || in.program.is_whole(view) || step.takes_strided(port, view)) continue;
    const View copy = in.temporary(view, in.program[view].type, view.shape);
    in.program.steps.push_back(PointwiseStep{view, {}, {}, copy, {}});
    view = copy;
  }
}

int64_t size_attribute(const NodeReader& in, const char* name) {
  const int64_t size = in.attribute<int64_t>(name, 0);
  if (size < 1) in.refuse(std::string("needs a positive attribute ") + name);
  return size;
}

// Absent if the node does not have this output.
View plan_output(const NodeReader& in, const OpStep& step, const OutputPort& port) {
  const View like = step.input(port.like);
  if (port.is_state) {
    in.require(bool(step.input("offsets")), "takes a dense batch and not packed tokens");
    in.require(like && in.program[like].place == Place::kInput,
               "has state that is not an input of the graph");
    return in.temporary(like, in.program[like].type, like.shape);
  }
  if (!like) return {};
  const size_t input = step.op->schema.input_index(port.like);
  Shape row;
  if (in.program[like].place == Place::kIndices) {
    in.token_indices(input);
  } else {
    row = in.activations(input).shape;
    in.require(row.rank() > 0, "has an input with too few axes");
    if (port.last_size) row = Shape(row.begin(), row.rank() - 1);
  }
  if (port.last_size) row = row + Shape{size_attribute(in, port.last_size)};
  return in.temporary(like, port.type(in.program[step.inputs[0]].type), row);
}

}  // namespace

void lower_our_node(const NodeReader& in) {
  const RegisteredOp& op = op_of(in);
  OpStep step{&op, op.schema.defaults, {}, {}};
  read_attributes(in, step);
  read_inputs(in, step);
  for (size_t port = 0; port < op.schema.outputs.size(); ++port) {
    const View view = plan_output(in, step, op.schema.outputs[port]);
    step.outputs.push_back(view);
    if (view) in.define(port, view);
  }
  in.program.steps.push_back(std::move(step));
}

}  // namespace ssmrt::graph
