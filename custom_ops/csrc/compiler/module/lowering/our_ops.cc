// Nodes of ai.ssmrt. Any registered op is taken: its own validation gives the shapes of its
// outputs.
#include "compiler/module/arguments.h"
#include "compiler/module/lowering/layers.h"

namespace ssmrt::module {
namespace {

struct NoDevice final : DeviceMemory {
  void copy(void*, const void*, int64_t) override {}
  const int32_t* upload(const int32_t* indices, int64_t) override { return indices; }
};

// Validates the call, and makes a buffer for each output that it asks for.
void plan_outputs(Builder& build, OpStep& step) {
  alignas(64) static char unread[64];
  step.outputs.assign(step.op->schema.outputs.size(), {});
  StepCall call(
      step,
      [&](const View& view, const Port& port) -> const void* {
        const char* const indices = build.program[view].host.get();
        if (port.holds != Holds::kIndices || !indices) return unread;
        return indices + view.offset * bytes_of(view.type);
      },
      [&](size_t port, DType type, const Shape& shape) {
        step.outputs[port] = build.temporary(type, Ints(shape.begin(), shape.end()));
        return unread;
      });
  NoDevice device;
  step.op->bind(call, device);
}

OpStep read_step(const Site& in) {
  const RegisteredOp* op = find_registered_op(in.node.type);
  OpStep step{op, op->schema.defaults, {}, {}};
  for (Attribute& attribute : step.attributes) {
    std::visit([&](auto& value) { value = in.node.attribute(attribute.name, value); },
               attribute.value);
  }
  for (size_t port = 0; port < op->schema.inputs.size(); ++port) {
    step.inputs.push_back(in.node.has(port) ? in[port] : View{});
  }
  return step;
}

Function depthwise_function(const Site& in) {
  static const std::map<std::string, Function> kFunctions = {
      {"none", Function::kNone},          {"relu", Function::kRelu}, {"relu2", Function::kRelu2},
      {"relu6", Function::kRelu6},        {"silu", Function::kSilu}, {"gelu", Function::kGelu},
      {"hardswish", Function::kHardSwish}};
  const auto found = kFunctions.find(in.node.text("activation", "none"));
  in.require(found != kFunctions.end(), "it has an unknown activation");
  return found->second;
}

void lower_our_op(const Site& in) {
  if (in.node.layer) return lower_convolution(in, depthwise_function(in));
  const std::vector<View> outputs = call_our_op(in.build, read_step(in));
  for (size_t port = 0; port < in.node.outputs.size(); ++port) {
    if (in.node.outputs[port] < 0) continue;
    in.require(port < outputs.size() && outputs[port], "it has an output that it does not compute");
    in.define(outputs[port], port);
  }
}

}  // namespace

std::vector<View> call_our_op(Builder& build, OpStep step) {
  for (size_t port = 0; port < step.inputs.size(); ++port) {
    View& view = step.inputs[port];
    // Indices always become a known value of the plan, which the host and the device both have.
    const bool holds_indices = step.op->schema.inputs[port].holds == Holds::kIndices;
    if (!view || (!holds_indices && step.row_stride(port, view))) continue;
    const bool before = std::exchange(build.must_know, holds_indices);
    view = build.copied(view, iota(view.rank()));
    build.must_know = before;
  }
  plan_outputs(build, step);
  std::vector<View> outputs = step.outputs;
  build.add(std::move(step));
  return outputs;
}

const RegisteredOp* find_registered_op(std::string_view type) {
  for (const RegisteredOp& op : registered_ops()) {
    if (op.schema.type == type) return &op;
  }
  return nullptr;
}

Operators our_operators() {
  Operators all;
  for (const RegisteredOp& op : registered_ops()) {
    unsigned indices = 0;
    for (size_t port = 0; port < op.schema.inputs.size(); ++port) {
      if (op.schema.inputs[port].holds == Holds::kIndices) indices |= 1u << port;
    }
    all.push_back({op.schema.type, lower_our_op, kManyOutputs | kIsHeavy, indices});
  }
  return all;
}

}  // namespace ssmrt::module
