// A node of ai.ssmrt becomes one call of its op, which validates it when it runs.
#include "compiler/lowering/node_reader.h"

namespace ssmrt::graph {
namespace {

// The ops whose outputs are shaped as `first_output` and `further_output` say.
constexpr std::string_view kStateless[] = {"MoE", "QuantizedEmbedding", "QuantizedLinear",
                                           "QuantizedMoE", "RMSNorm"};
constexpr std::string_view kStateful[] = {"CachedAttention", "CausalConv1d", "Mamba3Scan",
                                          "SelectiveScan", "SSDScan"};

template <size_t kCount>
bool is_among(const std::string_view (&types)[kCount], std::string_view type) {
  return std::find(types, types + kCount, type) != types + kCount;
}

const RegisteredOp& op_of(const NodeReader& in) {
  if (is_among(kStateless, in.node.type) || is_among(kStateful, in.node.type)) {
    for (const RegisteredOp& op : registered_ops()) {
      if (op.schema.type == in.node.type) return op;
    }
  }
  in.refuse("is not part of a packed language model");
}

void read_attributes(const NodeReader& in, OpStep& step) {
  for (Attribute& attribute : step.attributes) {
    std::visit([&](auto& value) { value = in.attribute(attribute.name, value); }, attribute.value);
  }
}

void read_inputs(const NodeReader& in, OpStep& step) {
  const std::vector<Port>& ports = step.op->schema.inputs;
  in.require(in.node.inputs.size() <= ports.size(), "has too many inputs");
  for (size_t port = 0; port < ports.size(); ++port) {
    const bool present = in.has(port) || ports[port].presence == Presence::kRequired;
    const View view = step.inputs.emplace_back(present ? in.any(port) : View{});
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

View first_output(const NodeReader& in) {
  if (in.node.type == "QuantizedEmbedding") {
    return in.temporary(in.token_indices(1), DType::kFloat32, {size_attribute(in, "width")});
  }
  const View x = in.activations(0);
  in.require(x.shape.rank() > 0, "has an input with too few axes");
  Shape shape = x.shape;
  if (in.node.type == "QuantizedLinear") {
    shape = Shape(x.shape.begin(), x.shape.rank() - 1) + Shape{size_attribute(in, "features")};
  }
  return in.temporary(x, in.program[x].type, shape);
}

View further_output(const NodeReader& in, const OpStep& step, size_t port) {
  if (in.node.type == "RMSNorm") {
    const View& x = step.inputs[0];
    return step.input("residual") ? in.temporary(x, DType::kFloat32, x.shape) : View{};
  }
  const View pool = step.pool_of(port);
  in.require(pool && in.program[pool].place == Place::kInput,
             "has state that is not an input of the graph");
  return in.temporary(pool, in.program[pool].type, pool.shape);
}

}  // namespace

void lower_our_node(const NodeReader& in) {
  const RegisteredOp& op = op_of(in);
  OpStep step{&op, op.schema.defaults, {}, {}};
  read_attributes(in, step);
  read_inputs(in, step);
  in.require(!is_among(kStateful, in.node.type) || step.input("offsets"),
             "takes a dense batch and not packed tokens");
  for (size_t port = 0; port < op.schema.outputs.size(); ++port) {
    const View view = port == 0 ? first_output(in) : further_output(in, step, port);
    step.outputs.push_back(view);
    if (view) in.define(port, view);
  }
  in.program.steps.push_back(std::move(step));
}

}  // namespace ssmrt::graph
